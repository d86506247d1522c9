//! Which gateways get a volume.

use super::*;

fn served_by(catalog: &Catalog, volume: VolumeId) -> Vec<&'static str> {
    PEERS.keys().copied().filter(|who| catalog.released_to(who, volume).is_ok()).collect()
}

#[test]
fn keys_go_to_the_attached_gateway_alone_and_only_until_it_is_detached() {
    let mut catalog = Catalog::example();
    assert_eq!([ALICES, BOBS].map(|id| served_by(&catalog, id)), [vec![], vec!["gateway2"]]);
    let attachment = catalog.attachment(BOBS, "gateway2");
    catalog.must("bob", Change::Detach { volume: BOBS, attachment });
    assert!(served_by(&catalog, BOBS).is_empty());
    catalog.must("bob", attach(BOBS, "gateway2", false, false));
    catalog.must("bob", Change::Detach { volume: BOBS, attachment });
    assert_eq!(served_by(&catalog, BOBS), ["gateway2"], "a late detach must not end a newer attachment");
}

#[test]
fn a_second_gateway_needs_a_takeover_unless_both_share() {
    for (first, second) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut catalog = Catalog::example();
        catalog.must("alice", attach(ALICES, "gateway1", first, false));
        if first && second {
            catalog.must("alice", attach(ALICES, "gateway2", second, false));
            assert_eq!(served_by(&catalog, ALICES), ["gateway1", "gateway2"]);
            catalog.must_not("alice", attach(ALICES, "gateway2", false, false), "machine \"gateway1\"");
        } else {
            catalog.must_not("alice", attach(ALICES, "gateway2", second, false), "machine \"gateway1\"");
        }
        catalog.must("alice", attach(ALICES, "gateway2", second, true));
        assert_eq!(served_by(&catalog, ALICES), ["gateway2"]);
    }
}

#[test]
fn attaching_again_changes_the_servers_and_keeps_the_attachment() {
    let mut catalog = Catalog::example();
    let (id, server) =
        (catalog.attachment(BOBS, "gateway2"), "[::1]:9".parse::<hazel_service::Address>().unwrap());
    let with_servers = |count| {
        let attachment = Attachment::new(key("gateway2"), false, vec![server.clone(); count]);
        Change::Attach { volume: BOBS, attachment, takeover: false }
    };
    catalog.must_not("bob", with_servers(33), "at most 32");
    catalog.must("bob", with_servers(1));
    assert!(matches!(&catalog.volume(BOBS).attachments[..], [it] if it.id == id && it.servers == [server]));
}

#[test]
fn only_a_gateway_that_is_not_revoked_is_attached_and_its_successor_takes_over() {
    let mut catalog = Catalog::example();
    catalog.must("admin", Change::RevokeMachine { name: name("gateway2") });
    assert!(served_by(&catalog, BOBS).is_empty());
    catalog.must_not("alice", attach(ALICES, "gateway2", false, false), "is revoked");
    for other in ["server1", "admin", "alice", "stranger"] {
        catalog.must_not("alice", attach(ALICES, other, false, false), "is no gateway");
    }
    catalog.must_not("bob", attach(BOBS, "gateway1", false, false), "--takeover");
    catalog.must("bob", attach(BOBS, "gateway1", false, true));
}

#[test]
fn small_sectors_are_shared_only_by_readers() {
    let mut catalog = Catalog::example();
    catalog.must(
        "alice",
        create_as(NEW, "new", 4096, Settings { small_sectors: true, ..Settings::default() }, &[]),
    );
    catalog.must_not("alice", attach(NEW, "gateway1", true, false), "several writers");
    catalog.must("alice", Change::SetSettings { volume: NEW, strict: false, read_only: true });
    catalog.must("alice", attach(NEW, "gateway1", true, false));
}

#[test]
fn an_attachment_stays_automatic_only_until_it_is_asked_for() {
    let mut catalog = Catalog::example();
    for (automatic, stays) in [(true, true), (true, true), (false, false), (true, false)] {
        let attachment = Attachment { automatic, ..Attachment::new(key("gateway1"), false, Vec::new()) };
        catalog.must("alice", Change::Attach { volume: ALICES, attachment, takeover: false });
        assert_eq!(catalog.volume(ALICES).attachments[0].automatic, stays);
    }
}
