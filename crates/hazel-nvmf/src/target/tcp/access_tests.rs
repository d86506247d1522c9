//! Hosts that must prove their names, and rules that change while hosts are connected.

use std::sync::atomic::Ordering::SeqCst;

use super::lab::{Lab, Peer, capsule, configure, connect_data, name, transfer};
use crate::dhchap::lab::{Host, credentials, offer, refusal_code, verdict};
use crate::spec::command::Sgl;
use crate::spec::fabrics::{ANY_CONTROLLER, AUTHENTICATION_RECEIVE, AUTHENTICATION_SEND, MUST_AUTHENTICATE};
use crate::spec::wire_len;
use crate::target::{Access, HostRule, Limits, Others};
use crate::{Command, Credentials, Status, opcode};

fn set_rule(lab: &Lab, rule: HostRule) {
    lab.registry.set_access(&name(1), Access { hosts: [(name(2), rule)].into(), ..Access::ANY_HOST });
}

fn guarded() -> (Lab, Credentials) {
    let (lab, credentials) = (Lab::new(Limits::default()), credentials());
    set_rule(&lab, HostRule::Authenticated(credentials.clone()));
    (lab, credentials)
}

fn carrying(kind: u8, len: usize) -> Command {
    Command::fabrics(kind).with_dword(10, 0xe901_0100).with_dword(11, wire_len(len))
}

fn send(peer: &mut Peer, message: &[u8]) -> Result<u64, Status> {
    peer.call(carrying(AUTHENTICATION_SEND, message.len()), message)
}

fn ask(peer: &mut Peer, message: &[u8]) -> Vec<u8> {
    send(peer, message).unwrap();
    peer.feed(&capsule(carrying(AUTHENTICATION_RECEIVE, 4096).with_sgl(Sgl::new(Sgl::TRANSPORT, 4096)), &[]));
    peer.read_with_data().remove(0).1.unwrap()
}

/// Goes as far as the controller's answer to the host's reply.
fn prove(peer: &mut Peer, credentials: &Credentials, is_wary: bool) -> Vec<u8> {
    let reply = Host::new(name(2), name(1), credentials, is_wary).reply(&ask(peer, &offer(&[1], &[1])));
    ask(peer, &reply)
}

/// A queue whose Connect has been answered, and its controller's ID.
fn candidate(lab: &Lab, queue_id: u32, controller_id: u16) -> (Peer, u16) {
    let mut peer = lab.dial();
    let result = peer.connect(queue_id, &connect_data(controller_id)).unwrap();
    (peer, (result ^ MUST_AUTHENTICATE).try_into().expect("authentication is demanded"))
}

fn controller(lab: &Lab, credentials: &Credentials) -> (Peer, Peer, u16) {
    let (mut admin, id) = candidate(lab, 0, ANY_CONTROLLER);
    prove(&mut admin, credentials, true);
    send(&mut admin, &verdict(true)).unwrap();
    admin.call(configure(1), &[]).unwrap();
    let (mut io, _) = candidate(lab, 1, id);
    prove(&mut io, credentials, false);
    (admin, io, id)
}

fn write(io: &mut Peer) -> Result<u64, Status> {
    io.call(transfer(opcode::WRITE, 1), &[0; 4096])
}

#[test]
fn a_host_gets_nothing_before_it_has_proved_itself() {
    let (lab, right) = guarded();
    let (mut admin, _) = candidate(&lab, 0, ANY_CONTROLLER);
    assert_eq!(admin.call(configure(1), &[]), Err(Status::AUTHENTICATION_REQUIRED));
    assert_eq!(admin.connect(0, &connect_data(ANY_CONTROLLER)), Err(Status::COMMAND_SEQUENCE_ERROR));
    assert_eq!(refusal_code(&prove(&mut admin, &credentials(), false)), Some(1));
    assert_eq!(refusal_code(&ask(&mut admin, &offer(&[1], &[1]))), Some(1));
    assert_eq!(admin.call(configure(1), &[]), Err(Status::AUTHENTICATION_REQUIRED));
    assert!(admin.survives(9) && !admin.survives(1));

    let (_admin, mut io, _) = controller(&lab, &right);
    assert_eq!((write(&mut io), lab.changes.load(SeqCst)), (Ok(0), 1));
}

#[test]
fn loopback_does_not_excuse_a_host_that_has_a_rule() {
    let (lab, _) = guarded();
    assert_eq!(lab.dial_port(true).connect(0, &connect_data(ANY_CONTROLLER)), Ok(MUST_AUTHENTICATE | 1));
    set_rule(&lab, HostRule::Denied);
    assert_eq!(lab.dial_port(true).connect(0, &connect_data(ANY_CONTROLLER)), Err(Status::HOST_NOT_ALLOWED));
}

#[test]
fn an_impostor_can_neither_use_nor_disturb_a_controller() {
    let (lab, right) = guarded();
    let (mut admin, mut io, id) = controller(&lab, &right);
    for queue_id in [0, 1, 2] {
        let (mut impostor, _) = candidate(&lab, queue_id, if queue_id == 0 { ANY_CONTROLLER } else { id });
        assert_eq!(write(&mut impostor), Err(Status::AUTHENTICATION_REQUIRED));
        assert_eq!(refusal_code(&prove(&mut impostor, &credentials(), false)), Some(1));
        assert_eq!(write(&mut impostor), Err(Status::AUTHENTICATION_REQUIRED));
        assert!(!impostor.survives(10));
    }
    let (mut second, _) = candidate(&lab, 2, id);
    prove(&mut second, &right, false);
    assert_eq!((admin.survives(0), write(&mut io), write(&mut second)), (true, Ok(0), Ok(0)));
    assert_eq!(lab.changes.load(SeqCst), 2);
}

#[test]
fn a_proof_is_worthless_once_its_rule_has_changed() {
    for rule in [HostRule::Denied, HostRule::Authenticated(credentials())] {
        let (lab, old) = guarded();
        let (mut admin, mut io, _) = controller(&lab, &old);
        let (mut late, _) = candidate(&lab, 0, ANY_CONTROLLER);
        prove(&mut late, &old, true);
        set_rule(&lab, rule);
        assert_eq!(send(&mut late, &verdict(true)), Err(Status::HOST_NOT_ALLOWED));
        assert_eq!(send(&mut late, &verdict(false)), Ok(0));
        assert_eq!(late.call(configure(1), &[]), Err(Status::AUTHENTICATION_REQUIRED));
        io.feed(&capsule(transfer(opcode::WRITE, 1), &[0; 4096]));
        assert_eq!((lab.changes.load(SeqCst), admin.survives(0), io.survives(0)), (0, false, false));
    }
}

#[test]
fn a_queue_that_joined_without_proof_does_not_outlive_the_return_of_the_secrets() {
    let (lab, right) = guarded();
    let (mut admin, _io, id) = controller(&lab, &right);
    set_rule(&lab, HostRule::Named);
    let mut unproved = lab.dial();
    unproved.connect(2, &connect_data(id)).unwrap();
    assert!(admin.survives(0));
    set_rule(&lab, HostRule::Authenticated(right));
    assert!(!unproved.survives(0));
}

#[test]
fn a_change_ends_only_the_controllers_that_it_shuts_out() {
    let lab = Lab::new(Limits::default());
    let (mut admin, _io) = lab.controller();
    let mut local = lab.dial_port(true);
    local.connect(0, &connect_data(ANY_CONTROLLER)).unwrap();
    set_rule(&lab, HostRule::Named);
    assert_eq!([admin.survives(0), local.survives(0)], [true, true]);
    lab.registry.set_access(&name(1), Access { others: Others::OnLoopback, ..Access::ANY_HOST });
    assert_eq!([admin.survives(0), local.survives(0)], [false, true]);
    set_rule(&lab, HostRule::Authenticated(credentials()));
    assert!(!local.survives(0));
}

#[test]
fn a_connected_host_may_prove_itself_again_but_must_not_fail() {
    let (lab, right) = guarded();
    let (mut admin, mut io, _) = controller(&lab, &right);
    for peer in [&mut admin, &mut io] {
        assert_eq!(refusal_code(&prove(peer, &right, false)), None);
    }
    assert_eq!(write(&mut io), Ok(0));
    prove(&mut io, &credentials(), false);
    assert_eq!([admin.survives(0), io.survives(0)], [false, false]);
}

#[test]
fn a_host_without_secrets_cannot_authenticate() {
    let lab = Lab::new(Limits::default());
    let (mut admin, _io) = lab.controller();
    assert_eq!(send(&mut admin, &offer(&[1], &[1])), Err(Status::INVALID_OPCODE));
}
