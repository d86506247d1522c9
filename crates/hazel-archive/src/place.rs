//! Where an archive is: a directory, or a prefix in an S3 bucket.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryStreamExt;
use hazel_catalog::Refusal;
use hazel_service::{Failure, OrLog};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{Error, GetResultPayload, ObjectStore, ObjectStoreExt, PutMode};

use crate::buffers::{BufferPool, PooledBuffer};

/// It bounds the memory that a hostile place can make a listing take.
const MAX_LISTED: usize = 1 << 24;
/// No writer takes this long for one file.
const STALE_AGE: Duration = Duration::from_secs(3600);

/// A place, as people name it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// An absolute path.
    Directory(PathBuf),
    /// The endpoint, the region and the credentials come from the usual `AWS_` variables.
    S3 {
        /// It must exist.
        bucket: String,
        /// It may be empty.
        prefix: Path,
    },
}

impl FromStr for Place {
    type Err = Box<dyn std::error::Error + Send + Sync>;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(rest) = text.strip_prefix("s3://") {
            let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
            if bucket.is_empty() || !bucket.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it))
            {
                return Err("a bucket's name has only letters, digits, dots and dashes".into());
            }
            return Ok(Self::S3 { bucket: bucket.into(), prefix: Path::parse(prefix)? });
        }
        if text.is_empty() || text.contains("://") || text.to_ascii_lowercase().starts_with("s3:") {
            return Err("a place is a directory, or s3://BUCKET/PREFIX".into());
        }
        // Links are left alone: whoever controls the place could change where they lead, and so make it seem a new one.
        let mut dir = PathBuf::new();
        for part in std::path::absolute(text)?.components() {
            match part {
                Component::ParentDir => dir = dir.join(part).canonicalize()?,
                _ => dir.push(part),
            }
        }
        Path::from_absolute_path(&dir)?;
        Ok(Self::Directory(dir))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Directory(dir) => dir.display().fmt(f),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

/// The objects in a place, by their names. Nothing that it returns is checked.
pub(crate) struct Store {
    objects: Box<dyn ObjectStore>,
    prefix: Path,
    pub(crate) place: Place,
    /// Stands for the place in the broker's records.
    pub(crate) hash: String,
    pub(crate) buffers: BufferPool,
    /// Files are read one after another, so that the first can be used while the next is read.
    file_reads: tokio::sync::Mutex<()>,
}

impl Store {
    pub(crate) fn connect(place: &Place) -> Result<Self, Failure> {
        let (objects, prefix, endpoint): (Box<dyn ObjectStore>, _, _) = match place {
            Place::Directory(dir) if dir.metadata().is_ok_and(|it| !it.is_dir()) => {
                return Err(Failure::usage(format!("{dir:?} is no directory")));
            }
            Place::Directory(dir) => (
                Box::new(LocalFileSystem::new().with_fsync(true)),
                Path::from_absolute_path(dir)?,
                String::new(),
            ),
            Place::S3 { bucket, prefix } => {
                let (objects, endpoint) = crate::s3::connect(bucket)?;
                (objects, prefix.clone(), endpoint)
            }
        };
        let hash = blake3::hash(format!("{endpoint}\n{place}").as_bytes()).to_hex()[..32].into();
        Ok(Self {
            objects,
            prefix,
            place: place.clone(),
            hash,
            buffers: BufferPool::default(),
            file_reads: ().into(),
        })
    }

    fn path(&self, name: &str) -> Path {
        name.split('/').fold(self.prefix.clone(), Path::join)
    }

    fn failed(&self, error: Error) -> Failure {
        let cause = format!("cannot use {:?}: {error}", self.place.to_string());
        match error {
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => Refusal::denied(cause).into(),
            _ => Refusal::unavailable(cause).into(),
        }
    }

    /// Absent if there is no such object.
    pub(crate) async fn get(&self, name: &str, max_len: usize) -> Result<Option<PooledBuffer>, Failure> {
        let found = match self.objects.get(&self.path(name)).await {
            Ok(found) => found,
            Err(Error::NotFound { .. }) => return Ok(None),
            Err(error) => return Err(self.failed(error)),
        };
        let too_large = || Failure::tampering(format!("object {name} is too large"));
        let len =
            usize::try_from(found.meta.size).ok().filter(|&len| len <= max_len).ok_or_else(too_large)?;
        let mut buffer = self.buffers.take();
        buffer.bytes.reserve_exact(len);
        match found.payload {
            GetResultPayload::File(file, _) => {
                let _turn = self.file_reads.lock().await;
                let reading = tokio::task::spawn_blocking(move || {
                    (&file).take(len as u64).read_to_end(&mut buffer.bytes)?;
                    uncache(&file).or_log("drop an object from the page cache");
                    Ok(Some(buffer))
                });
                let failed = |error: io::Error| {
                    self.failed(Error::Generic { store: "directory", source: error.into() })
                };
                reading.await?.map_err(failed)
            }
            GetResultPayload::Stream(mut parts) => {
                while let Some(part) = parts.try_next().await.map_err(|error| self.failed(error))? {
                    if buffer.bytes.len() + part.len() > len {
                        return Err(too_large());
                    }
                    buffer.bytes.extend_from_slice(&part);
                }
                Ok(Some(buffer))
            }
        }
    }

    /// It is durable when this returns, and nobody ever sees a part of it.
    pub(crate) async fn put(&self, name: &str, bytes: Bytes) -> Result<(), Failure> {
        self.objects.put(&self.path(name), bytes.into()).await.map_err(|error| self.failed(error))?;
        if let Place::Directory(dir) = &self.place {
            let path = dir.join(name);
            let uncaching = tokio::task::spawn_blocking(move || uncache(&File::open(path)?));
            uncaching.await?.or_log("drop an object from the page cache");
        }
        Ok(())
    }

    /// The same, unless the name is taken. Returns whether it was free.
    pub(crate) async fn create(&self, name: &str, bytes: Vec<u8>) -> Result<bool, Failure> {
        match self.objects.put_opts(&self.path(name), bytes.into(), PutMode::Create.into()).await {
            Ok(_) => Ok(true),
            Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) => Ok(false),
            Err(error) => Err(self.failed(error)),
        }
    }

    pub(crate) async fn delete(&self, name: &str) -> Result<(), Failure> {
        match self.objects.delete(&self.path(name)).await {
            Ok(()) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failed(error)),
        }
    }

    /// Each object under `folder` whose last name `parse` knows, with its size.
    pub(crate) async fn list<T>(
        &self,
        folder: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Vec<(T, u64)>, Failure> {
        let (mut listing, mut found, mut count) =
            (self.objects.list(Some(&self.path(folder))), Vec::new(), 0);
        while let Some(object) = listing.try_next().await.map_err(|error| self.failed(error))? {
            found.extend(object.location.filename().and_then(&parse).map(|it| (it, object.size)));
            count += 1;
            if count > MAX_LISTED {
                return Err(Refusal::no_space(format!(
                    "the place has over {MAX_LISTED} objects, which is the limit"
                ))
                .into());
            }
        }
        Ok(found)
    }

    /// A writer that is killed leaves `NAME#NUMBER` in a directory, which no listing shows.
    pub(crate) fn delete_partial_files(&self, folder: &str, is_ours: impl Fn(&str) -> bool) {
        let Place::Directory(dir) = &self.place else { return };
        let entries = |dir: PathBuf| dir.read_dir().into_iter().flatten().flatten();
        for file in entries(dir.join(folder)).flat_map(|folder| entries(folder.path())) {
            let is_partial =
                file.file_name().to_string_lossy().split_once('#').is_some_and(|(name, _)| is_ours(name));
            let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
            if is_partial && age().is_some_and(|age| age > STALE_AGE) {
                std::fs::remove_file(file.path()).or_log("delete a partial object");
            }
        }
    }
}

/// An object is read or written once. In the page cache it would only push out what other programs need.
fn uncache(file: &File) -> io::Result<()> {
    Ok(posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_place_means_the_same_one_and_others_are_refused() {
        let shown = |text: &str| text.parse::<Place>().map(|place| place.to_string()).ok();
        for text in ["/a b/c#1", "/a b/c#1/", "//a b/./c#1", "/usr/../a b/c#1"] {
            assert_eq!(shown(text).unwrap(), "/a b/c#1");
        }
        assert_eq!(shown("s3://bucket/a/b/"), shown("s3://bucket/a/b"));
        assert_eq!(shown("s3://bucket").unwrap(), "s3://bucket/");
        for text in
            ["", "s3://", "s3:bucket", "S3://bucket", "s3://a?b/c", "s3://b/../c", "https://host/b", "/a\nb"]
        {
            assert_eq!(shown(text), None, "{text:?}");
        }
    }
}
