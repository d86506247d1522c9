//! The broker's side of keeping labels: it learns from one that is ahead of the catalog, and replaces one that is behind.

use hazel_catalog::label::{self, Head};
use hazel_catalog::{Catalog, Label, Recipients};
use hazel_control::{BrokerError, Caller, LabelCheck};
use hazel_core::{DeviceId, VolumeId};

use crate::Kbs;
use crate::event::Event;
use crate::kbs::{Author, now_micros};
use crate::store::Urgency;

impl Kbs {
    pub(crate) fn judge_label(
        &self,
        caller: &Caller,
        device: DeviceId,
        label: &Label,
        held: &[VolumeId],
    ) -> Result<LabelCheck, BrokerError> {
        let (_, catalog) = self.vault.current()?;
        let key = catalog.label_key();
        let head = Head::open(&key, device, &label.head);
        let edition = head.as_ref().map(|head| head.edition);
        let is_news = edition.is_some_and(|edition| catalog.is_news(device, edition));
        if is_news && label.body.is_empty() {
            return Ok(LabelCheck::WantsBody);
        }
        if is_news || catalog.awaited().any(|it| it.id == device) {
            self.as_server(caller, device, Event::LabelRead { device, was_ahead: is_news }, |old, new| {
                let body = head
                    .as_ref()
                    .filter(|head| old.is_news(device, head.edition))
                    .map(|head| head.open_body(&key, label));
                let body = body
                    .map(|body| body.ok_or("the label's body does not belong to its head"))
                    .transpose()?;
                new.hear(device, held, edition.zip(body));
                new.count_merge(now_micros());
                Ok(())
            })?;
        }

        let check = self.answer(caller, "show a label", |catalog, member| {
            catalog.check_server(member, device)?;
            let mut receipts = self.receipts()?;
            // The label also knows of backups whose receipts were lost with the store.
            let shown = head.as_ref().map(|head| head.recipients.receipts(&key)).unwrap_or_default();
            if !shown.is_subset(&receipts) {
                self.store.add_receipts(&shown).map_err(|error| self.store.failed(error))?;
                receipts.extend(shown);
            }
            let recipients = Recipients::from_receipts(&key, &receipts);
            Ok(label::issue(catalog, device, recipients, head.as_ref())
                .ok_or_else(|| catalog.awaiting_label(device)))
        })?;
        match check {
            Ok(label) => Ok(LabelCheck::Replace(label)),
            Err(awaited) if awaited.is_empty() => Ok(LabelCheck::Current),
            Err(awaited) => {
                self.as_server(caller, device, Event::KeysLabelled { device }, |old, new| {
                    new.confirm_label(device, &awaited);
                    new.count_change(old, now_micros());
                    Ok(())
                })?;
                Ok(LabelCheck::Again)
            }
        }
    }

    /// Whether the catalog has nothing to learn from the label with this head. This is cheap, since it makes no new label.
    pub(crate) fn has_learnt_from(
        &self,
        caller: &Caller,
        device: DeviceId,
        head: &[u8],
    ) -> Result<bool, BrokerError> {
        let (_, catalog) = self.vault.current()?;
        let is_its_server =
            catalog.admit(&caller.peer).and_then(|member| catalog.check_server(&member, device)).is_ok();
        let head = Head::open(&catalog.label_key(), device, head).filter(|_| is_its_server);
        Ok(head.is_some_and(|head| !catalog.is_news(device, head.edition))
            && catalog.awaited().all(|it| it.id != device))
    }

    /// The caller is judged by the catalog that results, since the one before may be too old to know it.
    fn as_server(
        &self,
        caller: &Caller,
        device: DeviceId,
        event: Event,
        change: impl Fn(&Catalog, &mut Catalog) -> Result<(), &'static str>,
    ) -> Result<(), BrokerError> {
        let author = Author {
            caller,
            events: vec![event],
            urgency: Urgency::Needed,
            room: crate::store::MAX_CATALOG_LEN,
        };
        self.update(author, |old| {
            let mut new = old.clone();
            change(old, &mut new).map_err(hazel_catalog::Refusal::invalid)?;
            let server = new.admit(&caller.peer).map_err(BrokerError::denied)?;
            new.check_server(&server, device)?;
            Ok(Some(new))
        })
    }
}
