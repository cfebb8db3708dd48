//! A run of a chain's records, as an object named `audit/<chain>/<first record>-<end>.audit`.

use std::io::Read;
use std::ops::Range;

use bytes::Bytes;
use flate2::Compression;
use flate2::bufread::{DeflateDecoder, DeflateEncoder};
use quire_model::envelope::Format;
use quire_model::threads::blocking;
use quire_model::{Result, error, refuse};
use quire_proto::{AuditHead, AuditRun};
use sha2::{Digest, Sha256};

use crate::layout::numbers_in;
use crate::objects::Objects;

const FORMAT: Format = Format { magic: *b"QAUD", version: 1 };

pub(super) fn folder(chain: &str) -> String {
    format!("audit/{chain}")
}

/// The records that the object at this path holds.
pub(super) fn span(path: &str) -> Option<Range<u64>> {
    numbers_in(path, ".audit").map(|[first, end]| first..end)
}

fn hash_after(before: &AuditHead, records: &[Bytes]) -> Bytes {
    let next = |hash: Bytes, record| Sha256::new().chain_update(hash).chain_update(record).finalize().to_vec().into();
    records.iter().fold(before.hash.clone(), next)
}

/// Stores the records that follow a head, and returns the head after them.
pub(super) async fn write(
    objects: &dyn Objects,
    chain: &str,
    before: AuditHead,
    records: Vec<Bytes>,
) -> Result<AuditHead> {
    let end = before.records + records.len() as u64;
    let path = format!("{}/{}-{end}.audit", folder(chain), before.records);
    let encode = move || {
        let (hash, mut joined, mut deflated) = (hash_after(&before, &records), Vec::new(), Vec::new());
        for record in &records {
            prost::encoding::encode_varint(record.len() as u64, &mut joined);
            joined.extend_from_slice(record);
        }
        DeflateEncoder::new(joined.as_slice(), Compression::fast()).read_to_end(&mut deflated)?;
        Result::<_>::Ok((hash, FORMAT.encode(&AuditRun { before: Some(before), records: deflated.into() })))
    };
    let (hash, contents) = blocking(encode).await?;
    let run = quire_cache::describe(path, &contents);
    objects.put(&run.path, contents.into()).await?;
    Ok(AuditHead { run: Some(run), records: end, hash })
}

/// The head before the run that ends at this one, and the run's records. They come from the store and from no cache,
/// and only if they lead from the one hash to the other.
pub(super) async fn read(objects: &dyn Objects, head: &AuditHead) -> Result<(AuditHead, Vec<Bytes>)> {
    read_with_contents(objects, head).await.map(|(before, records, _)| (before, records))
}

/// As [`read`], of the run behind this head that holds the last record before `end`, and without its later records.
pub(super) async fn read_before(
    objects: &dyn Objects,
    mut head: AuditHead,
    end: u64,
) -> Result<(AuditHead, Vec<Bytes>)> {
    loop {
        let (before, mut records) = read(objects, &head).await?;
        if before.records < end {
            records.truncate((end - before.records) as usize);
            return Ok((before, records));
        }
        head = before;
    }
}

pub(super) async fn read_with_contents(
    objects: &dyn Objects,
    head: &AuditHead,
) -> Result<(AuditHead, Vec<Bytes>, Bytes)> {
    let (head, file) = (head.clone(), head.run.clone().unwrap_or_default());
    let contents = objects.get(&file.path, 0..file.bytes).await?;
    let decode = move || {
        let run: AuditRun = FORMAT.decode(&contents, &file.path)?;
        let (before, records) = (run.before.unwrap_or_default(), inflated(&run.records));
        let records = records.ok_or_else(|| error!(Damaged, "{} is damaged: it cannot be unpacked", file.path))?;
        let is_next = !records.is_empty() && before.records.checked_add(records.len() as u64) == Some(head.records);
        let is_first_sound = before.run.is_some() || before == AuditHead::default();
        if !is_next || !is_first_sound || hash_after(&before, &records) != head.hash {
            refuse!(Damaged, "{} has been changed: its entries do not lead to the anchored hash", file.path);
        }
        Ok((before, records, contents))
    };
    blocking(decode).await
}

fn inflated(deflated: &[u8]) -> Option<Vec<Bytes>> {
    let (mut joined, mut records) = (Vec::new(), Vec::new());
    DeflateDecoder::new(deflated).read_to_end(&mut joined).ok()?;
    let mut rest = Bytes::from(joined);
    while !rest.is_empty() {
        let length = prost::decode_length_delimiter(&mut rest).ok().filter(|length| *length <= rest.len())?;
        records.push(rest.split_to(length));
    }
    Some(records)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::objects::Store;

    /// The forger knows the format, so every checksum is right.
    #[tokio::test]
    async fn a_run_that_was_rewritten_does_not_lead_to_the_anchored_hash() {
        let folder = tempfile::tempdir().unwrap();
        let objects = Store::in_folder(folder.path()).unwrap();
        let records = |texts: &[&'static str]| texts.iter().copied().map(Bytes::from).collect::<Vec<_>>();
        let first = write(&objects, "c", AuditHead::default(), records(&["a"])).await.unwrap();
        let anchored = write(&objects, "c", first.clone(), records(&["b", "c"])).await.unwrap();
        assert_eq!(read(&objects, &anchored).await.unwrap(), (first.clone(), records(&["b", "c"])));
        let cut_off = AuditHead { run: None, ..first.clone() };
        for (before, texts) in
            [(&first, &["b", "x"][..]), (&first, &["c", "b"]), (&first, &["c"]), (&cut_off, &["b", "c"])]
        {
            let run = write(&objects, "c", before.clone(), records(texts)).await.unwrap().run;
            let refusal = read(&objects, &AuditHead { run, ..anchored.clone() }).await.unwrap_err();
            assert!(refusal.to_string().starts_with("[XX001]") && refusal.message.contains("changed"), "{refusal}");
        }
    }
}
