//! The response codes that Hazel acts on, or explains.

const RC_INITIALIZE: u32 = 0x100;
pub(super) const RC_PCR_CHANGED: u32 = 0x128;
pub(super) const RC_OBJECT_MEMORY: u32 = 0x902;
pub(super) const RC_SESSION_MEMORY: u32 = 0x903;
pub(super) const RC_YIELDED: u32 = 0x908;
pub(super) const RC_TESTING: u32 = 0x90a;
pub(super) const RC_RETRY: u32 = 0x922;
/// These two name the first session as the culprit.
pub(super) const RC_POLICY_FAIL: u32 = 0x99d;
const RC_BAD_AUTH: u32 = 0x9a2;

pub(crate) fn explain(code: u32) -> &'static str {
    match code {
        RC_INITIALIZE => ": it has not been started (swtpm needs --flags not-need-init,startup-clear)",
        RC_OBJECT_MEMORY | RC_SESSION_MEMORY => ": its memory is full",
        RC_YIELDED | RC_TESTING | RC_RETRY => ": it stayed busy",
        RC_PCR_CHANGED => ": its PCRs keep changing",
        RC_POLICY_FAIL => ": the PCRs do not satisfy the policy",
        RC_BAD_AUTH => ": its owner or endorsement hierarchy has a password",
        _ => "",
    }
}
