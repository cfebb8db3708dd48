//! A branch's WAL in a shared store: frame `n` of an epoch is the object `wal/<branch>/<epoch>/<n>`.
//!
//! Each is made by a create-only PUT, and acknowledged in order. A later writer puts a seal at the first free `n`, and
//! ignores what lies past it. So the earlier one can acknowledge nothing more, however long it was paused.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};
use futures::{StreamExt, TryStreamExt, stream};
use quire_model::envelope::{CHECKSUM_BYTES, Format, HEADER_BYTES};
use quire_model::{BranchId, Code, Epoch, Result, error, refuse};

use crate::layout::numbers_in;
use crate::objects::{Listed, Objects};

pub const FOLDER: &str = "wal";
/// A frame is sent only once the one this far before it is in the store.
pub const MAX_IN_FLIGHT: usize = 4;
const READS_AT_ONCE: usize = 32;

/// Holds the frame's place, and its payload.
const FRAME: Format = Format { magic: *b"QSFR", version: 1 };
/// Holds nothing, so it is shorter than any frame.
const SEAL: Format = Format { magic: *b"QSEA", version: 1 };
const SEAL_BYTES: u64 = (HEADER_BYTES + CHECKSUM_BYTES) as u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub branch: BranchId,
    pub epoch: Epoch,
    pub number: u64,
}

impl Place {
    fn path(self) -> String {
        format!("{FOLDER}/{}/{}/{:020}", self.branch, self.epoch, self.number)
    }

    /// `None` for a seal, which is never collected.
    pub fn of_frame(object: &Listed) -> Option<Self> {
        let mut numbers = object.path.strip_prefix(FOLDER)?.strip_prefix('/')?.split('/').map(str::parse);
        let (branch, epoch, number) = (numbers.next()?.ok()?, numbers.next()?.ok()?, numbers.next()?.ok()?);
        (object.bytes != SEAL_BYTES).then_some(Self { branch: BranchId(branch), epoch: Epoch(epoch), number })
    }

    fn head(self) -> Vec<u8> {
        [self.branch.0, self.epoch.0, self.number].into_iter().flat_map(u64::to_le_bytes).collect()
    }
}

/// Returns once the frame is in the store. After an error it may be there or not.
pub async fn append(objects: &dyn Objects, place: Place, payload: &[u8]) -> Result<()> {
    let frame = Bytes::from(FRAME.seal(&[&place.head(), payload]));
    if objects.create(&place.path(), frame.clone()).await? != frame {
        refuse!(Unavailable, "a later writer has sealed epoch {}", place.epoch);
    }
    Ok(())
}

/// Ends an epoch for good, and returns the payloads of its frames from this one on. For a frame that is damaged,
/// `local_copy` is asked.
pub async fn seal(
    objects: &dyn Objects,
    from: Place,
    local_copy: impl Fn(u64) -> Option<Bytes> + Sync,
) -> Result<Vec<Bytes>> {
    let (frames, _) = numbers(objects, from).await?;
    let (mut end, seal) = (from, Bytes::from(SEAL.seal(&[])));
    // The earlier writer may still be adding frames, but only until it finds that its lease has lapsed.
    loop {
        if !frames.contains(&end.number) {
            check_may_end(objects, &frames, end).await?;
            if objects.create(&end.path(), seal.clone()).await? == seal {
                break;
            }
        }
        end.number += 1;
    }
    let local_copy = &local_copy;
    let read = |number| async move {
        match read(objects, Place { number, ..from }).await {
            Err(cause) if cause.code == Code::Damaged => local_copy(number).ok_or(cause),
            outcome => outcome,
        }
    };
    stream::iter(from.number..end.number).map(read).buffered(READS_AT_ONCE).try_collect().await
}

/// The payloads of an epoch's frames from this one on, as far as they have come.
pub(crate) async fn frames(objects: &dyn Objects, from: Place) -> Result<Vec<Bytes>> {
    let (frames, seal) = numbers(objects, from).await?;
    let end = (from.number..).find(|number| !frames.contains(number)).unwrap_or(from.number);
    if seal.is_some_and(|seal| seal > end) {
        refuse!(Damaged, "{} is missing from the object store", Place { number: end, ..from }.path());
    }
    check_may_end(objects, &frames, Place { number: end, ..from }).await?;
    let read = |number| read(objects, Place { number, ..from });
    stream::iter(from.number..end).map(read).buffered(READS_AT_ONCE).try_collect().await
}

/// Of an epoch's frames, and of its seal.
async fn numbers(objects: &dyn Objects, within: Place) -> Result<(BTreeSet<u64>, Option<u64>)> {
    let listed = objects.list(&format!("{FOLDER}/{}/{}", within.branch, within.epoch)).await?;
    let seals = listed.iter().filter(|object| object.bytes == SEAL_BYTES);
    let seal = seals.filter_map(|object| numbers_in(&object.path, "")).map(|[number]| number).min();
    Ok((listed.iter().filter_map(Place::of_frame).map(|place| place.number).collect(), seal))
}

/// A frame that was not listed is lost if one that had to wait for it was.
async fn check_may_end(objects: &dyn Objects, listed: &BTreeSet<u64>, end: Place) -> Result<()> {
    if listed.last().is_some_and(|last| *last >= end.number + MAX_IN_FLIGHT as u64)
        && objects.find(&end.path()).await?.is_none_or(|found| found == SEAL.seal(&[]))
    {
        refuse!(Damaged, "{} is missing from the object store, and is not the last frame", end.path());
    }
    Ok(())
}

async fn read(objects: &dyn Objects, place: Place) -> Result<Bytes> {
    let (path, head) = (place.path(), place.head());
    let frame = objects.find(&path).await?.ok_or_else(|| error!(Damaged, "{path} is missing from the object store"))?;
    let mut payload = FRAME.open(&frame, &path)?;
    if !payload.starts_with(&head) {
        refuse!(Damaged, "{path} is damaged: it holds another frame");
    }
    payload.advance(head.len());
    Ok(payload)
}
