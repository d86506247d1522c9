#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| hazel_link::fuzz::link(input));
