//! The written forms of attesters' settings and of rules.

use std::path::Path;

use hazel_attest::{AttesterConfig, Claims, Kind, Pcrs, Rule, Tpm};

fn rules() -> [String; 4] {
    let hex = |len| "aB".repeat(len);
    [
        "kind = 'certificate'".to_owned(),
        format!("kind = 'tpm'\nkeys = ['{0}']\npcrs = {{ 7 = '{0}', 12 = '{0}' }}", hex(32)),
        format!(
            "kind = 'sev-snp'\nmeasurement = '{}'\nprocessor = 'turin'\n\
             min_firmware = {{ fmc = 1, bootloader = 2, tee = 3, snp = 4, microcode = 5 }}",
            hex(48)
        ),
        format!(
            "kind = 'tdx'\nmrtd = '{0}'\nrtmr0 = '{0}'\nrtmr1 = '{0}'\nrtmr2 = '{0}'\n\
             min_tee_tcb_svn = '{1}'\nmin_tcb_evaluation = 17",
            hex(48),
            hex(16)
        ),
    ]
}

#[test]
fn rules_round_trip_and_take_no_unknown_field() {
    for text in rules() {
        let rule: Rule = toml::from_str(&text).unwrap();
        assert!(text.starts_with(&format!("kind = '{}'", rule.kind())));
        assert_eq!(rule.kind().to_string().parse::<Kind>(), Ok(rule.kind()));
        assert_eq!(toml::from_str::<Rule>(&toml::to_string(&rule).unwrap()).unwrap(), rule);
        assert_eq!(serde_json::from_str::<Rule>(&serde_json::to_string(&rule).unwrap()).unwrap(), rule);
        assert!(toml::from_str::<Rule>(&format!("{text}\nallow_debug = true")).is_err());
    }
}

#[test]
fn a_rule_cannot_leave_out_or_misspell_what_it_measures() {
    let value = "00".repeat(32);
    let tables = [String::new(), format!("24 = '{value}'"), format!("07 = '{value}'"), "7 = '00'".to_owned()];
    for table in tables {
        assert!(toml::from_str::<Rule>(&format!("kind = 'tpm'\npcrs = {{ {table} }}")).is_err(), "{table}");
    }
    for kind in ["tpm", "sev-snp", "tdx"] {
        assert!(toml::from_str::<Rule>(&format!("kind = '{kind}'")).is_err(), "{kind}");
    }
}

#[test]
fn only_a_certificate_rule_accepts_the_unattested() {
    let (rules, claims) = (rules().map(|text| toml::from_str::<Rule>(&text).unwrap()), Claims::unattested());
    assert_eq!(claims.check(&rules), Ok(()));
    let refusal = claims.check(&rules[1..]).unwrap_err().to_string();
    assert_eq!(refusal, "kind is certificate (unattested), expected tpm or sev-snp or tdx");
    assert!(claims.check(&[]).unwrap_err().to_string().contains("accepts nothing"));
}

#[test]
fn attesters_have_defaults_and_resolve_their_paths() {
    for (text, resolved) in [
        ("kind = 'certificate'", "kind = 'certificate'"),
        ("kind = 'tpm'", "kind = 'tpm'\ndevice = '/dev/tpmrm0'\npcrs = [0, 2, 4, 7, 8, 9, 12]"),
        ("kind = 'tpm'\ndevice = 'a'\npcrs = [7, 0]", "kind = 'tpm'\ndevice = '/base/a'\npcrs = [0, 7]"),
        ("kind = 'sev-snp'", "kind = 'sev-snp'"),
        ("kind = 'sev-snp'\ncertificates = 'a'", "kind = 'sev-snp'\ncertificates = '/base/a'"),
        ("kind = 'tdx'\ncollateral = 'a'", "kind = 'tdx'\ncollateral = '/base/a'"),
    ] {
        let config = toml::from_str::<AttesterConfig>(text).unwrap().resolve(Path::new("/base"));
        assert_eq!(toml::to_string(&config).unwrap().trim().replace('"', "'"), resolved);
        assert!(text.starts_with(&format!("kind = '{}'", config.kind())));
        assert!(toml::from_str::<AttesterConfig>(&format!("{text}\nroot = 'mine.pem'")).is_err());
    }
}

#[test]
fn parses_what_a_command_line_gives() {
    assert_eq!("23, 0,7".parse::<Pcrs>().unwrap().to_string(), "0,7,23");
    for list in ["", "24", "0,,1", "-1", "seven"] {
        assert!(list.parse::<Pcrs>().is_err(), "{list}");
    }
    assert!(toml::from_str::<AttesterConfig>("kind = 'tpm'\npcrs = []").is_err());
    assert!("".parse::<Tpm>().is_err() && "sgx".parse::<Kind>().is_err());
}
