//! The views that services have, so that each is told only of its own changes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use hazel_catalog::{Catalog, CommonRecords, Member, Name, View, ViewUpdate};
use hazel_control::{BrokerError, Caller, Fingerprint, RefusedCall, Role};
use parking_lot::Mutex;

use crate::Kbs;

const ACTION: &str = "follow the catalog";
/// For each service. One whose view is not among them gets a whole one.
const MAX_KEPT: usize = 4;
/// Longer than a service waits for a change.
const KEPT_FOR: Duration = Duration::from_secs(60);

struct Sent {
    view: View,
    common: CommonRecords,
}

/// The most recently used come last.
type Kept = VecDeque<(Instant, Arc<Sent>)>;

#[derive(Default)]
pub(crate) struct SentViews(Mutex<HashMap<Fingerprint, Kept>>);

impl SentViews {
    fn get(&self, service: Fingerprint, revision: u64) -> Option<Arc<Sent>> {
        let mut all = self.0.lock();
        let kept = all.get_mut(&service)?;
        let (_, sent) = kept.remove(kept.iter().position(|(_, sent)| sent.view.revision == revision)?)?;
        kept.push_back((Instant::now(), sent.clone()));
        Some(sent)
    }

    fn insert(&self, service: Fingerprint, sent: Arc<Sent>) {
        let mut all = self.0.lock();
        let kept = all.entry(service).or_default();
        kept.push_back((Instant::now(), sent));
        kept.drain(..kept.len().saturating_sub(MAX_KEPT));
    }

    /// Views hold the secrets of hosts, so none outstays its use.
    pub(crate) fn drop_unused(&self) {
        self.0.lock().retain(|_, kept| {
            kept.retain(|(used, _)| used.elapsed() < KEPT_FOR);
            !kept.is_empty()
        });
    }
}

impl Kbs {
    /// What a caller sees also depends on its evidence, and so on its connection, and on a setting that can be reloaded.
    fn revision(&self, catalog: &Catalog, caller: &Caller) -> u64 {
        catalog.revision ^ caller.connection ^ self.certificate_lifetime().as_secs()
    }

    fn complete(&self, catalog: &Catalog, caller: &Caller, view: View) -> View {
        View {
            revision: self.revision(catalog, caller),
            certificate_seconds: self.certificate_lifetime().as_secs(),
            ..view
        }
    }

    fn note_withheld(&self, caller: &Caller, view: &View) {
        view.withheld.iter().for_each(|cause| self.refuse(RefusedCall::of(caller, "serve a volume", cause)));
    }

    pub(crate) fn whole_view(&self, caller: &Caller, volume: Option<&Name>) -> Result<View, BrokerError> {
        self.answer(caller, ACTION, |catalog, member| {
            let view =
                volume.map_or_else(|| catalog.view(member), |name| catalog.view_of_volume(member, name));
            self.note_withheld(caller, &view);
            Ok(self.complete(catalog, caller, view))
        })
    }

    /// The view that a service has, if that is still known, and the one that it should have.
    fn views(
        &self,
        catalog: &Catalog,
        member: &Member,
        caller: &Caller,
        known: Option<u64>,
    ) -> (Option<Arc<Sent>>, Arc<Sent>) {
        let old = known.and_then(|known| self.sent_views.get(member.key(), known));
        let new = self.sent_views.get(member.key(), self.revision(catalog, caller)).unwrap_or_else(|| {
            let view = old
                .as_ref()
                .map_or_else(|| catalog.view(member), |old| catalog.view_after(member, &old.view));
            let sent = Arc::new(Sent {
                view: self.complete(catalog, caller, view),
                common: catalog.common_records(),
            });
            self.sent_views.insert(member.key(), sent.clone());
            sent
        });
        (old, new)
    }

    pub(crate) fn update_view(
        &self,
        caller: &Caller,
        known: Option<u64>,
    ) -> Result<Option<ViewUpdate>, BrokerError> {
        self.answer(caller, ACTION, |catalog, member| {
            member.require(&[Role::Local, Role::Remote])?;
            let (old, new) = self.views(catalog, member, caller, known);
            Ok((known != Some(new.view.revision)).then(|| {
                self.note_withheld(caller, &new.view);
                ViewUpdate::between(old.as_ref().map(|old| &old.view), &new.view)
            }))
        })
    }

    pub(crate) fn has_news_for(&self, caller: &Caller, known: u64) -> Result<bool, BrokerError> {
        self.answer(caller, ACTION, |catalog, member| {
            member.require(&[Role::Local, Role::Remote])?;
            let (Some(old), new) = self.views(catalog, member, caller, Some(known)) else { return Ok(true) };
            // A serial that falls shows a store that was put back, which the disks' labels have to correct.
            Ok(new.view.serial < old.view.serial
                || View { revision: known, serial: old.view.serial, ..new.view.clone() } != old.view
                || member.role() == Role::Remote && new.common != old.common)
        })
    }
}
