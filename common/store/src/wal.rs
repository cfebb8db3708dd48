//! The write-ahead log of a branch, of Raft or of the audit: numbered, checksummed frames in files that are filled
//! with zeros beforehand.
//!
//! A frame is written only after the one before it is synced. So only the last frame can be torn, and recovery trims
//! it; anything else that does not check out is damage, and recovery refuses it by the file's name.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use quire_model::envelope::{CHECKSUM_BYTES, Format, HEADER_BYTES};
use quire_model::{Error, Result, error, refuse};

use crate::disk::{Disk, DiskFile};

/// Holds the number of the file's first frame, a random salt, and the file's length.
const FILE: Format = Format { magic: *b"QWAL", version: 1 };
const FILE_HEAD_BYTES: usize = HEADER_BYTES + 24 + CHECKSUM_BYTES;
/// A file's last bytes become its salt once the next file exists, so that the loss of that one shows.
const MARK_BYTES: usize = 8;
/// Holds the file's salt, the frame's number, the payload's length, and the payload. No user knows the salt, so no
/// value inside a torn frame can pass for a later frame.
const FRAME: Format = Format { magic: *b"QFRM", version: 1 };
const FRAME_OVERHEAD_BYTES: usize = HEADER_BYTES + 20 + CHECKSUM_BYTES;

pub struct Wal {
    disk: Arc<dyn Disk>,
    folder: String,
    /// The first frame of each file, ascending.
    files: Vec<u64>,
    open: Option<OpenFile>,
    next_frame: u64,
    max_file_bytes: usize,
    syncs: bool,
}

struct OpenFile {
    file: Box<dyn DiskFile>,
    salt: u64,
    end: usize,
    /// Where the mark lies.
    bytes: usize,
}

impl Wal {
    /// A new log whose frames outlive their process, but not a loss of power. It can be used after an error.
    pub fn unsynced(disk: Arc<dyn Disk>, folder: String, max_file_bytes: usize) -> Self {
        Self { disk, folder, files: Vec::new(), open: None, next_frame: 0, max_file_bytes, syncs: false }
    }

    /// By number, the payloads that are still sound. A loss of power may have torn any of an [unsynced](Wal::unsynced) log.
    pub fn salvage(disk: &dyn Disk, folder: &str) -> Result<BTreeMap<u64, Bytes>> {
        let mut payloads = BTreeMap::new();
        for name in disk.list(folder)?.iter().filter(|name| name.ends_with(".wal")) {
            let contents = Bytes::from(disk.read(&format!("{folder}/{name}"))?);
            let Some(salt) = contents.get(HEADER_BYTES + 8..HEADER_BYTES + 16) else { continue };
            let starts = memchr::memmem::find_iter(&contents, salt).filter_map(|at| at.checked_sub(HEADER_BYTES));
            payloads.extend(starts.filter_map(|at| frame_at(&contents, at, (&salt[..]).get_u64_le())));
        }
        Ok(payloads)
    }

    /// Opens the log, and returns the payloads of the frames from `from_frame` on, or of all that it still has.
    pub fn recover(
        disk: Arc<dyn Disk>,
        folder: String,
        from_frame: Option<u64>,
        max_file_bytes: usize,
    ) -> Result<(Self, Vec<Bytes>)> {
        let names = disk.list(&folder)?;
        let mut files: Vec<u64> = names.iter().filter_map(|name| name.strip_suffix(".wal")?.parse().ok()).collect();
        files.sort_unstable();
        let from_frame = from_frame.or(files.first().copied()).unwrap_or(0);
        let needed = files.partition_point(|first| *first <= from_frame).checked_sub(1);
        let mut wal = Self { disk, folder, files, open: None, next_frame: from_frame, max_file_bytes, syncs: true };
        let mut payloads = Vec::new();
        if let Some(needed) = needed {
            for place in needed..wal.files.len() {
                let frames = wal.replay(place)?;
                payloads.extend(frames.into_iter().skip(from_frame.saturating_sub(wal.files[place]) as usize));
            }
        }
        if wal.next_frame < from_frame || (needed.is_none() && (from_frame > 0 || !wal.files.is_empty())) {
            refuse!(
                Damaged,
                "{} is damaged: frames are missing from frame {from_frame} on",
                wal.disk.name(&wal.folder)
            );
        }
        Ok((wal, payloads))
    }

    fn path(&self, first_frame: u64) -> String {
        format!("{}/{first_frame:020}.wal", self.folder)
    }

    fn replay(&mut self, place: usize) -> Result<Vec<Bytes>> {
        let (first, path) = (self.files[place], self.path(self.files[place]));
        let name = self.disk.name(&path);
        let named = |cause| Error::from(cause).within(&name);
        let mut contents = Bytes::from(self.disk.read(&path).map_err(named)?);
        let head =
            contents.get(..FILE_HEAD_BYTES).ok_or_else(|| error!(Damaged, "{name} is damaged: it is cut short"))?;
        let mut head = FILE.open(&contents.slice_ref(head), &name)?;
        let (stored_first, salt) = (head.get_u64_le(), head.get_u64_le());
        if head.get_u64_le() != contents.len() as u64 {
            refuse!(Damaged, "{name} is damaged: it has another length than it was made with");
        }
        let mark = contents.split_off(contents.len() - MARK_BYTES);
        let (mut payloads, mut end) = (Vec::new(), FILE_HEAD_BYTES);
        while let Some((number, payload)) = frame_at(&contents, end, salt)
            && number == first + payloads.len() as u64
        {
            end += FRAME_OVERHEAD_BYTES + payload.len();
            payloads.push(payload);
        }
        self.next_frame = first + payloads.len() as u64;
        // Only the frame that was being written can have left its salt and number beyond the last sound one.
        let is_later =
            |at: usize| (&contents[end + at + 8..]).try_get_u64_le().is_ok_and(|number| number > self.next_frame);
        let goes_on = memchr::memmem::find_iter(&contents[end..], &salt.to_le_bytes()).any(is_later);
        let next_file = self.files.get(place + 1);
        if next_file.is_none() && mark == salt.to_le_bytes()[..] {
            refuse!(Damaged, "{name} is damaged: the file that follows it is missing");
        }
        if stored_first != first || goes_on || next_file.is_some_and(|next| *next != self.next_frame) {
            refuse!(
                Damaged,
                "{name} is damaged at byte {end}: frame {} is unreadable, and is not the last",
                self.next_frame
            );
        }
        if next_file.is_none() {
            let mut file = self.disk.open(&path).map_err(named)?;
            if let Some(last) = contents[end..].iter().rposition(|byte| *byte != 0) {
                tracing::warn!(file = name, at = end, "trimming a torn last frame");
                file.write_at(end as u64, &vec![0; last + 1]).map_err(named)?;
            }
            // What a killed process wrote can be read before it is durable.
            file.sync().map_err(named)?;
            self.open = Some(OpenFile { file, salt, end, bytes: contents.len() });
        }
        Ok(payloads)
    }

    pub fn next_frame(&self) -> u64 {
        self.next_frame
    }

    pub fn has_room(&self, payload_bytes: usize) -> bool {
        self.open.as_ref().is_some_and(|open| open.end + FRAME_OVERHEAD_BYTES + payload_bytes <= open.bytes)
    }

    /// Sets aside the space for the next frame. This is where a full disk shows, and an error here loses nothing.
    pub fn make_room(&mut self, payload_bytes: usize) -> Result<()> {
        if self.has_room(payload_bytes) {
            return Ok(());
        }
        // Files start small and grow, so that an idle branch costs little. Even a failed creation may have left a
        // file that claims the next frame, so the old one is closed first.
        let last = self.open.take();
        let last_bytes = last.as_ref().map_or(0, |last| last.bytes + MARK_BYTES);
        let usual = (4 * last_bytes).clamp(self.max_file_bytes / 16, self.max_file_bytes);
        let bytes = usual.max(FILE_HEAD_BYTES + FRAME_OVERHEAD_BYTES + payload_bytes + MARK_BYTES);
        let (path, salt) = (self.path(self.next_frame), rand::random::<u64>());
        let head = FILE.seal(&[&self.next_frame.to_le_bytes(), &salt.to_le_bytes(), &(bytes as u64).to_le_bytes()]);
        let file = self.disk.create(&path, &head, bytes as u64).and_then(|()| self.disk.open(&path));
        let file = file.map_err(|cause| Error::from(cause).within("cannot extend the WAL"))?;
        self.open = Some(OpenFile { file, salt, end: FILE_HEAD_BYTES, bytes: bytes - MARK_BYTES });
        if self.files.last() != Some(&self.next_frame) {
            self.files.push(self.next_frame);
            if let Some(OpenFile { mut file, salt, bytes, .. }) = last.filter(|_| self.syncs) {
                file.write_at(bytes as u64, &salt.to_le_bytes()).and_then(|()| file.sync())?;
            }
        }
        Ok(())
    }

    /// Writes and syncs a frame for which there is room. After an error nobody knows what the disk holds, and the
    /// log must not be used again.
    pub fn append(&mut self, payload: &[u8]) -> Result<()> {
        let has_room = self.has_room(payload.len());
        let open =
            self.open.as_mut().filter(|_| has_room).ok_or_else(|| error!(Internal, "no room was made for a frame"))?;
        let length = (payload.len() as u32).to_le_bytes();
        let frame = FRAME.seal(&[&open.salt.to_le_bytes(), &self.next_frame.to_le_bytes(), &length, payload]);
        let written = open.file.write_at(open.end as u64, &frame);
        let written = written.and_then(|()| if self.syncs { open.file.sync() } else { Ok(()) });
        open.end += if written.is_ok() { frame.len() } else { 0 };
        written
            .map_err(|cause| Error::from(cause).within(self.disk.name(&self.path(self.files[self.files.len() - 1]))))?;
        self.next_frame += 1;
        Ok(())
    }

    /// Removes the files that hold only frames before this one. The last file always stays.
    pub fn trim(&mut self, before_frame: u64) -> Result<()> {
        while self.files.get(1).is_some_and(|second| *second <= before_frame) {
            self.disk.remove(&self.path(self.files[0]))?;
            self.files.remove(0);
            if self.syncs {
                // This makes the removal durable. A file that came back without its successor would leave a gap.
                self.disk.open(&self.path(self.files[0]))?;
            }
        }
        Ok(())
    }
}

/// The number and payload of the whole frame that starts at this byte, if one does.
fn frame_at(contents: &Bytes, at: usize, salt: u64) -> Option<(u64, Bytes)> {
    let mut head = contents.get(at + HEADER_BYTES..)?;
    let (found_salt, number, length) =
        (head.try_get_u64_le().ok()?, head.try_get_u64_le().ok()?, head.try_get_u32_le().ok()?);
    let end = at + FRAME_OVERHEAD_BYTES + length as usize;
    let sealed = (found_salt == salt && end <= contents.len()).then(|| contents.slice(at..end))?;
    let body = FRAME.open(&sealed, "").ok()?;
    Some((number, body.slice(body.len() - length as usize..)))
}

#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use quire_model::Code;

    use super::*;
    use crate::disk::LocalDisk;

    const PAYLOADS: [&str; 3] = ["first", "second", "third"];

    fn recover(folder: &Path, from_frame: u64, file_bytes: usize) -> Result<(Wal, Vec<Bytes>)> {
        Wal::recover(Arc::new(LocalDisk::open(folder).unwrap()), "log".into(), Some(from_frame), file_bytes)
    }

    /// The path of the first file, and where each frame of a single file ends.
    fn write(folder: &Path, file_bytes: usize) -> (PathBuf, Vec<usize>) {
        let (mut wal, _) = recover(folder, 0, file_bytes).unwrap();
        let ends = PAYLOADS.map(|payload| {
            wal.make_room(payload.len()).unwrap();
            wal.append(payload.as_bytes()).unwrap();
            wal.open.as_ref().unwrap().end
        });
        (folder.join(wal.path(0)), ends.into())
    }

    #[test]
    fn a_torn_last_frame_is_trimmed_and_any_earlier_damage_names_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let (path, ends) = write(folder.path(), 64 << 10);
        let whole = std::fs::read(&path).unwrap();
        for at in 0..ends[2] {
            let mut changed = whole.clone();
            changed[at] ^= 0x10;
            std::fs::write(&path, changed).unwrap();
            match recover(folder.path(), 0, 64 << 10) {
                Ok((mut wal, payloads)) => {
                    assert!(at >= ends[1] && payloads == PAYLOADS[..2], "byte {at}");
                    wal.append(b"x").unwrap();
                    assert_eq!(recover(folder.path(), 0, 64 << 10).unwrap().1, ["first", "second", "x"]);
                }
                Err(refusal) => {
                    // A changed number makes the last frame look like a later one.
                    assert!(at < ends[1] + FRAME_OVERHEAD_BYTES && refusal.code == Code::Damaged, "byte {at}");
                    assert!(refusal.message.contains(path.to_str().unwrap()));
                }
            }
        }
    }

    #[test]
    fn a_shortened_file_a_lost_last_file_and_damage_to_the_last_two_frames_are_no_torn_writes() {
        let is_damaged = |folder: &Path| recover(folder, 0, 1).is_err_and(|refusal| refusal.code == Code::Damaged);
        let folder = tempfile::tempdir().unwrap();
        let (path, ends) = write(folder.path(), 64 << 10);
        let mut contents = std::fs::read(&path).unwrap();
        std::fs::write(&path, &contents[..ends[0] + MARK_BYTES]).unwrap();
        assert!(is_damaged(folder.path()));
        ends[1..].iter().for_each(|end| contents[end - 1] ^= 1);
        std::fs::write(&path, contents).unwrap();
        assert!(is_damaged(folder.path()));

        let folder = tempfile::tempdir().unwrap();
        std::fs::remove_file(write(folder.path(), 1).0.with_file_name(format!("{:020}.wal", 2))).unwrap();
        assert!(is_damaged(folder.path()));
    }

    #[test]
    fn a_missing_file_is_damage_unless_a_manifest_covers_it() {
        let folder = tempfile::tempdir().unwrap();
        let (first_file, _) = write(folder.path(), 1);
        recover(folder.path(), 1, 1).unwrap().0.trim(1).unwrap();
        assert!(!first_file.exists());
        assert_eq!(recover(folder.path(), 1, 1).unwrap().1, PAYLOADS[1..]);
        for from_frame in [0, 4] {
            assert_eq!(recover(folder.path(), from_frame, 1).err().unwrap().code, Code::Damaged);
        }
    }
}
