#![no_main]

hazel_fuzz::fuzz_target!(|input: &[u8]| hazel_nvmf::fuzz::authentication(input));
