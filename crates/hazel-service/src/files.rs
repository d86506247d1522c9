//! Writing files so that they outlive a power cut, and reading those that hold secrets.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use zeroize::Zeroizing;

/// A file or directory was not created.
#[derive(Debug, thiserror::Error)]
#[error("cannot create {path:?}")]
pub struct FileError {
    path: PathBuf,
    source: io::Error,
}

/// Durably writes a new file with the given mode, less the umask. Fails if anything has that name,
/// and leaves no part of a file behind on failure.
pub fn create(path: &Path, contents: &[u8], mode: u32) -> Result<(), FileError> {
    let failed = |source| FileError { path: path.into(), source };
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path).map_err(failed)?;
    file.write_all(contents).and_then(|()| file.sync_all()).and_then(|()| sync_parent(path)).map_err(
        |error| {
            // The first error is the one worth reporting.
            let _ = fs::remove_file(path);
            failed(error)
        },
    )
}

/// Durably gives a file new contents, all at once. It keeps its mode and its owner. The caller must keep other
/// writers out. If only the last step fails, which makes the change durable, the file has changed all the same.
pub fn replace(path: &Path, contents: &[u8]) -> Result<(), FileError> {
    let path = path.canonicalize().map_err(|source| FileError { path: path.into(), source })?;
    write_through_draft(&path, contents, 0o600, |file| {
        let (old, new) = (path.metadata()?, file.metadata()?);
        if (new.uid(), new.gid()) != (old.uid(), old.gid()) {
            fchown(file, Some(old.uid()), Some(old.gid()))?;
        }
        file.set_permissions(old.permissions())
    })
}

/// As [`replace`], for a file that may not exist yet. It gets the given mode, less the umask.
pub fn put(path: &Path, contents: &[u8], mode: u32) -> Result<(), FileError> {
    write_through_draft(path, contents, mode, |_| Ok(()))
}

fn write_through_draft(
    path: &Path,
    contents: &[u8],
    mode: u32,
    prepare: impl Fn(&File) -> io::Result<()>,
) -> Result<(), FileError> {
    let draft = path.with_added_extension("new");
    let write = || {
        // A crash may have left one, and if that fails, so does the next step.
        let _ = fs::remove_file(&draft);
        let mut file = File::options().write(true).create_new(true).mode(mode).open(&draft)?;
        prepare(&file)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&draft, path)?;
        sync_parent(path)
    };
    write().map_err(|source| {
        let _ = fs::remove_file(&draft);
        FileError { path: draft, source }
    })
}

/// Durably makes a new directory with the given mode, less the umask. Fails if anything has that name.
pub fn create_dir(path: &Path, mode: u32) -> Result<(), FileError> {
    DirBuilder::new()
        .mode(mode)
        .create(path)
        .and_then(|()| sync_parent(path))
        .map_err(|source| FileError { path: path.into(), source })
}

/// The same, unless the directory is there already.
pub fn ensure_dir(path: &Path, mode: u32) -> Result<(), FileError> {
    if path.is_dir() { Ok(()) } else { create_dir(path, mode) }
}

/// The same, along with the parents that it lacks.
pub fn ensure_dirs(path: &Path, mode: u32) -> Result<(), FileError> {
    let missing: Vec<_> =
        path.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.is_dir()).collect();
    // Another process may be making the same ones.
    missing.into_iter().rev().try_for_each(|it| create_dir(it, mode).or_else(|_| ensure_dir(it, mode)))
}

/// Durably adds to the end of a file.
pub fn append(path: &Path, contents: &[u8]) -> Result<(), FileError> {
    let append = |mut file: File| file.write_all(contents).and_then(|()| file.sync_all());
    File::options()
        .append(true)
        .open(path)
        .and_then(append)
        .map_err(|source| FileError { path: path.into(), source })
}

/// Gives what root has made to the owner of `model`, whom an operator's `sudo` would otherwise lock out.
pub fn hand_over(file: &File, model: &Path) -> io::Result<()> {
    let model = model.metadata()?;
    if file.metadata()?.uid() == 0 && model.uid() != 0 {
        fchown(file, Some(model.uid()), Some(model.gid()))?;
    }
    Ok(())
}

/// Makes the creation, renaming or removal of `path` durable.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

/// Reads a file or a pipe of at most `max_len` bytes, and leaves no copy of them behind.
pub fn read_secret(path: &Path, max_len: usize) -> io::Result<Zeroizing<Vec<u8>>> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let stated = usize::try_from(metadata.len()).ok().filter(|_| metadata.is_file());
    let room = stated.map_or(max_len, |len| len.min(max_len)) + 1;
    // With all its room from the start, the buffer never moves.
    let mut bytes = Zeroizing::new(Vec::with_capacity(room));
    if file.take(room as u64).read_to_end(&mut bytes)? == room {
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, format!("it has over {} bytes", room - 1)));
    }
    Ok(bytes)
}

/// The same for a file of one line, without the byte-order mark and the line ending that an editor may add.
pub fn read_secret_line(path: &Path) -> io::Result<Zeroizing<String>> {
    let bytes = read_secret(path, 1024)?;
    let text = str::from_utf8(&bytes)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 text"))?;
    Ok(Zeroizing::new(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn new_things_get_their_mode_and_replace_nothing() {
        let root = tempfile::tempdir().unwrap();
        let (dir, file) = (root.path().join("dir"), root.path().join("dir/key"));
        create_dir(&dir, 0o700).unwrap();
        create(&file, b"first", 0o600).unwrap();
        assert_eq!(create_dir(&dir, 0o700).unwrap_err().source.kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(create(&file, b"second", 0o600).unwrap_err().source.kind(), io::ErrorKind::AlreadyExists);
        assert_eq!(fs::read(&file).unwrap(), b"first");
        let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        assert_eq!((mode(&dir), mode(&file)), (0o700, 0o600));
    }

    #[test]
    fn a_secret_is_read_whole_or_not_at_all() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff} word \r\n").unwrap();
        assert_eq!(*read_secret_line(file.path()).unwrap(), " word ");
        assert_eq!(read_secret(file.path(), 11).unwrap().len(), 11);
        for too_long in [file.path(), Path::new("/dev/zero")] {
            assert_eq!(read_secret(too_long, 10).unwrap_err().kind(), io::ErrorKind::FileTooLarge);
        }
    }

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all() {
        let root = tempfile::tempdir().unwrap();
        let [file, link, draft] = ["file", "link", "file.new"].map(|name| root.path().join(name));
        create(&file, b"first", 0o400).unwrap();
        std::os::unix::fs::symlink(&file, &link).unwrap();
        fs::write(&draft, b"left by a crash").unwrap();
        replace(&link, b"second").unwrap();
        assert!(link.is_symlink() && !draft.exists());
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o400);
        fs::create_dir(&draft).unwrap();
        replace(&file, b"third").unwrap_err();
        assert_eq!(fs::read(&file).unwrap(), b"second");
    }
}
