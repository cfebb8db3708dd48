//! Extends one chain. Its last runs are merged with the new records, so a quiet node does not leave a file a second.

use bytes::Bytes;
use quire_model::Result;
use quire_proto::AuditAnchor;

use super::{Audit, runs};

/// No merge makes a run of more bytes than this, before they are deflated.
pub(super) const MERGED_BYTES: usize = 4 << 20;

pub(super) struct Chain {
    pub anchor: AuditAnchor,
    /// Of the last runs, oldest first. Each is more than twice the next.
    sizes: Vec<usize>,
    /// Objects that are no longer part of it.
    replaced: Vec<String>,
}

impl Chain {
    pub fn new(anchor: AuditAnchor) -> Self {
        Self { anchor, sizes: Vec::new(), replaced: Vec::new() }
    }

    /// After an error it is as it was, and the same records are to be given again.
    pub async fn extend(&mut self, audit: &Audit, records: &[Bytes], next_frame: u64, has_ended: bool) -> Result<()> {
        let (mut anchor, mut sizes) =
            (AuditAnchor { next_frame, has_ended, ..self.anchor.clone() }, self.sizes.clone());
        let (mut head, mut merged) = (anchor.head.take().unwrap_or_default(), Vec::new());
        if !records.is_empty() {
            let (mut bytes, mut records) = (records.iter().map(Bytes::len).sum::<usize>(), records.to_vec());
            while let Some(last) = sizes.pop_if(|last| *last <= 2 * bytes && *last + bytes <= MERGED_BYTES) {
                // A run that has been damaged stays, for `VERIFY AUDIT` to find.
                let Ok((before, earlier)) = runs::read(audit.objects.as_ref(), &head).await else {
                    sizes.clear();
                    break;
                };
                merged.extend(std::mem::replace(&mut head, before).run.map(|run| run.path));
                (bytes, records) = (bytes + last, [earlier, records].concat());
            }
            head = runs::write(audit.objects.as_ref(), &anchor.chain, head, records).await?;
            if 2 * bytes > MERGED_BYTES {
                sizes.clear();
            }
            sizes.push(bytes);
        }
        anchor.head = Some(head);
        audit.coordinator.anchor(anchor.clone()).await?;
        (self.anchor, self.sizes) = (anchor, sizes);
        self.replaced.append(&mut merged);
        Ok(())
    }

    pub async fn delete_replaced(&mut self, audit: &Audit) -> Result<()> {
        if !self.replaced.is_empty() {
            audit.objects.delete(&self.replaced).await?;
            self.replaced.clear();
        }
        Ok(())
    }

    /// Deletes the runs that a crash left beside the chain. If their names do not tell which those are, all stay.
    pub async fn delete_strays(&mut self, audit: &Audit) -> Result<()> {
        let listed = audit.objects.list(&runs::folder(&self.anchor.chain)).await?;
        let mut strays: Vec<_> =
            listed.into_iter().filter_map(|run| Some((runs::span(&run.path)?, run.path))).collect();
        strays.sort_unstable_by_key(|(span, _)| std::cmp::Reverse(span.end));
        let mut end = self.anchor.head.as_ref().map_or(0, |head| head.records);
        if strays.windows(2).any(|pair| pair[0].0.end == pair[1].0.end) {
            return Ok(());
        }
        strays.retain(|(span, _)| {
            let is_link = span.end == end;
            end = if is_link { span.start } else { end };
            !is_link
        });
        self.replaced.extend(strays.into_iter().filter(|_| end == 0).map(|(_, path)| path));
        self.delete_replaced(audit).await
    }
}
