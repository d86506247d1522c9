//! The keys of archives, and the record of each one's newest manifest.

use hazel_core::{ArchiveId, Key};
use hazel_trust::Role;

use super::{Catalog, Member};
use crate::{ArchiveRecord, Refusal};

/// For each tenant.
const MAX_ARCHIVES: usize = 1024;
const MAX_HASH_LEN: usize = 64;

impl Catalog {
    /// What the keys of all archives follow from. Every backup has it, however old.
    pub fn archive_secret(&self) -> Key {
        self.anchor_secret.0.derive(&[b"hazel archives"])
    }

    /// What a tenant's archive of this ID shows as its owner, and its key. Another tenant gets another pair.
    pub fn archive_keys(&self, tenant: &Member, id: ArchiveId) -> Result<[Key; 2], Refusal> {
        tenant.require(&[Role::Tenant])?;
        self.check_not_blind()?;
        let secret = self.archive_secret();
        let owner = secret.derive(&[b"owner", &id.to_bytes(), tenant.name.as_str().as_bytes()]);
        let key = secret.for_archive(owner.expose());
        Ok([owner, key])
    }

    /// `after` is the digest that the tenant has checked the new manifest against.
    pub(super) fn record_archive(
        &mut self,
        tenant: &Member,
        new: &ArchiveRecord,
        after: Option<&String>,
    ) -> Result<(), Refusal> {
        let archives = &mut self.tenant_mut(&tenant.name)?.archives;
        let is_full = archives.len() >= MAX_ARCHIVES;
        match archives.iter_mut().find(|old| old.id == new.id) {
            _ if new.place.len().max(new.digest.len()) > MAX_HASH_LEN => {
                Err(Refusal::invalid("a hash is too long"))
            }
            Some(old) if old == new => Ok(()),
            Some(old) if Some(&old.digest) == after && old.sequence <= new.sequence => {
                old.clone_from(new);
                Ok(())
            }
            Some(_) => Err(Refusal::conflict("the archive has changed meanwhile")),
            None if is_full => Err(Refusal::no_space(format!(
                "the tenant has {MAX_ARCHIVES} archives already, which is the limit"
            ))),
            None => {
                archives.push(new.clone());
                Ok(())
            }
        }
    }
}

/// Adds to `kept` whatever is further on in `other`, so that no merge lets an archive go back.
pub(super) fn merge(kept: &mut Vec<ArchiveRecord>, other: Vec<ArchiveRecord>) {
    for record in other {
        match kept.iter_mut().find(|own| own.id == record.id) {
            Some(own) if own.sequence < record.sequence => *own = record,
            Some(_) => {}
            None => kept.push(record),
        }
    }
}
