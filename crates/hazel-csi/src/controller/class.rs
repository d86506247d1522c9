//! From a claim and its StorageClass to the volume that is wanted.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use hazel_client::{Limits, Settings, WantedVolume};
use hazel_core::{MAX_SECTORS, SECTOR_SIZE};
use hazel_service::Size;
use tonic::Status;

use crate::access::Access;
use crate::calls::{missing, required};
use crate::csi::{CapacityRange, CreateVolumeRequest};

const SECTOR: u64 = SECTOR_SIZE as u64;
/// For a request that names no size.
const DEFAULT_BYTES: u64 = 1 << 30;
/// Starts the parameters that Kubernetes adds, or reads itself.
const RESERVED: &str = "csi.storage.k8s.io/";

/// The sizes that a range allows, if a volume must have `least` bytes.
pub(super) fn sizes(range: CapacityRange, least: u64) -> Result<RangeInclusive<u64>, Status> {
    let unsigned = |bytes| u64::try_from(bytes).map_err(|_| Status::invalid_argument("a size is negative"));
    let (required, limit) = (unsigned(range.required_bytes)?, unsigned(range.limit_bytes)?);
    let most = if limit == 0 { MAX_SECTORS } else { MAX_SECTORS.min(limit / SECTOR) } * SECTOR;
    let sizes = if required == 0 { DEFAULT_BYTES.min(most) } else { required }
        .max(least)
        .next_multiple_of(SECTOR)..=most;
    if sizes.is_empty() {
        let least = Size::new(least);
        return Err(Status::out_of_range(format!(
            "this volume must have from {least} to 1P, in multiples of 4096 bytes"
        )));
    }
    Ok(sizes)
}

fn parse<T: FromStr<Err: Display>>(key: &str, value: &str) -> Result<T, Status> {
    value
        .trim()
        .parse()
        .map_err(|cause| Status::invalid_argument(format!("parameter {key} is {value:?}: {cause}")))
}

/// It leaves the source to the caller.
pub(super) fn wanted(request: &CreateVolumeRequest) -> Result<WantedVolume, Status> {
    let name = parse("name", required(&request.name, "name")?)?;
    let least =
        request.volume_capabilities.iter().map(|it| Ok(Access::parse(Some(it), false)?.least_bytes()));
    let least = least.collect::<Result<Vec<_>, Status>>()?.into_iter().max();
    let sizes = sizes(
        request.capacity_range.unwrap_or_default(),
        least.ok_or_else(|| missing("volume's capability"))?,
    )?;
    let (mut settings, mut copies, mut limits) = (Settings::default(), 1, Limits::default());
    for (key, value) in request.parameters.iter().filter(|(key, _)| !key.starts_with(RESERVED)) {
        match key.as_str() {
            "copies" => copies = parse(key, value)?,
            "protection" => settings.protection = parse(key, value)?,
            "strict" => settings.strict = parse(key, value)?,
            "iops" => limits.iops = parse(key, value)?,
            "bandwidth" => limits.bandwidth = parse::<Size>(key, value)?.bytes(),
            "sectorSize" => {
                settings.small_sectors = match parse::<Size>(key, value)?.bytes() {
                    512 => true,
                    4096 => false,
                    _ => return Err(Status::invalid_argument("parameter sectorSize must be 512 or 4096")),
                }
            }
            _ => {
                return Err(Status::invalid_argument(format!(
                    "there is no parameter {key:?}; there are copies, protection, sectorSize, strict, iops and bandwidth"
                )));
            }
        }
    }
    Ok(WantedVolume { name, sizes, settings, copies, limits, source: None })
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;
    use crate::csi::volume_capability::{AccessMode, AccessType, access_mode};
    use crate::csi::{Empty, VolumeCapability};

    #[test]
    fn a_size_is_rounded_up_and_never_passes_its_limit() {
        let size = |required_bytes, limit_bytes, least| {
            sizes(CapacityRange { required_bytes, limit_bytes }, least)
                .map(|it| *it.start())
                .map_err(|it| it.code())
        };
        assert_eq!([size(1, 0, 4096), size(0, 0, 4096), size(0, 9000, 4096)], [4096, 1 << 30, 8192].map(Ok));
        assert_eq!(size(1 << 20, 0, 300 << 20), Ok(300 << 20));
        for refused in [size(5000, 5000, 4096), size(i64::MAX, 0, 4096), size(0, 1 << 20, 16 << 20)] {
            assert_eq!(refused, Err(Code::OutOfRange));
        }
        assert_eq!(size(-1, 0, 4096), Err(Code::InvalidArgument));
    }

    #[test]
    fn a_class_gives_the_settings_and_each_mistake_in_it_is_named() {
        let with = |parameters: &[(&str, &str)]| {
            let access_mode = Some(AccessMode { mode: access_mode::Mode::SingleNodeWriter.into() });
            wanted(&CreateVolumeRequest {
                name: "claim".into(),
                volume_capabilities: vec![VolumeCapability {
                    access_mode,
                    access_type: Some(AccessType::Block(Empty {})),
                }],
                parameters: parameters.iter().map(|&(key, value)| (key.into(), value.into())).collect(),
                ..CreateVolumeRequest::default()
            })
        };
        let class = [
            ("copies", "2"),
            ("sectorSize", "512"),
            ("strict", "true"),
            ("iops", "900 "),
            ("bandwidth", "20M"),
        ];
        let volume = with(&[&class[..], &[("csi.storage.k8s.io/pv/name", "x")]].concat()).unwrap();
        assert_eq!((volume.copies, volume.limits), (2, Limits { iops: 900, bandwidth: 20 << 20 }));
        assert_eq!(volume.settings, Settings { small_sectors: true, strict: true, ..Settings::default() });
        for (key, value) in
            [("copys", "2"), ("copies", "two"), ("sectorSize", "1024"), ("protection", "full")]
        {
            assert!(with(&[(key, value)]).unwrap_err().message().contains(key));
        }
    }
}
