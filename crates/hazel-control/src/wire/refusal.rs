//! A refusal as a gRPC status.
//!
//! gRPC itself uses some of the same codes, as for a server that cannot be reached. So a refusal is marked as one.

use hazel_catalog::Refusal;
use hazel_service::{Causes, Code};
use tonic::Status;
use tonic::metadata::MetadataValue;

const MARK: &str = "hazel-refusal";
const CODES: [(Code, tonic::Code); 10] = [
    (Code::NotFound, tonic::Code::NotFound),
    (Code::Exists, tonic::Code::AlreadyExists),
    (Code::InUse, tonic::Code::FailedPrecondition),
    (Code::NoSpace, tonic::Code::ResourceExhausted),
    (Code::Denied, tonic::Code::PermissionDenied),
    (Code::Unavailable, tonic::Code::Unavailable),
    (Code::Conflict, tonic::Code::Aborted),
    (Code::Invalid, tonic::Code::InvalidArgument),
    (Code::Tampering, tonic::Code::DataLoss),
    (Code::Failed, tonic::Code::Unknown),
];

/// The status that stands for a refusal.
pub fn refuse(Refusal { code, message }: Refusal) -> Status {
    let code = CODES.iter().find(|(own, _)| *own == code).map_or(tonic::Code::Unknown, |(_, code)| *code);
    let mut status = Status::new(code, message);
    status.metadata_mut().insert(MARK, MetadataValue::from_static("1"));
    status
}

/// The refusal that a status stands for, if any. Its message is safe to print.
pub fn refusal_in(status: &Status) -> Option<Refusal> {
    let (code, _) =
        CODES.iter().find(|(_, code)| *code == status.code() && status.metadata().contains_key(MARK))?;
    Some(Refusal { code: *code, message: Causes(&std::io::Error::other(status.message())).to_string() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_code_comes_back_and_no_status_of_grpc_itself_passes_for_one() {
        for (code, grpc_code) in CODES {
            let refusal = Refusal { code, message: "no".into() };
            assert_eq!(refusal_in(&refuse(refusal.clone())), Some(refusal));
            assert_eq!(refusal_in(&Status::new(grpc_code, "no")), None);
        }
    }
}
