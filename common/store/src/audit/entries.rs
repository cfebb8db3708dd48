//! Reads the chains as one entry for each statement. A chain is read backwards, so an outcome comes before its start.

use std::collections::HashMap;
use std::sync::Arc;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use prost::Message;
use quire_model::{Result, error};
use quire_proto::{AuditAnchor, AuditHead, AuditOutcome, AuditRecord, AuditStart};

use super::Audit;

pub struct Entry {
    pub node: Arc<str>,
    pub start: AuditStart,
    /// `None` while the statement runs, or if its chain ended first.
    pub outcome: Option<AuditOutcome>,
    pub has_chain_ended: bool,
    pub tables: Vec<String>,
    pub catalog_version: u64,
}

impl Audit {
    /// The entries of every chain, a run at a time.
    pub async fn entries(self: &Arc<Self>) -> Result<BoxStream<'static, Result<Vec<Entry>>>> {
        let (anchors, audit) = (self.anchors().await?, self.clone());
        let chain = move |AuditAnchor { chain, node, head, has_ended, .. }| {
            let (audit, node) = (audit.clone(), Arc::<str>::from(node));
            let next = move |(head, mut outcomes): (AuditHead, HashMap<u64, AuditRecord>)| {
                let (audit, chain, node) = (audit.clone(), chain.clone(), node.clone());
                async move {
                    if head.run.is_none() {
                        return Result::<_>::Ok(None);
                    }
                    let ((before, records), mut entries) = (audit.read_back(&chain, &head).await?, Vec::new());
                    for record in records.into_iter().rev().map(AuditRecord::decode) {
                        let mut record =
                            record.map_err(|cause| error!(Damaged, "an audit entry is damaged: {cause}"))?;
                        let Some(start) = record.start.take() else {
                            outcomes.insert(record.statement, record);
                            continue;
                        };
                        let AuditRecord { outcome, tables, catalog_version, .. } =
                            outcomes.remove(&record.statement).unwrap_or(record);
                        let node = node.clone();
                        entries.push(Entry {
                            node,
                            start,
                            outcome,
                            has_chain_ended: has_ended,
                            tables,
                            catalog_version,
                        });
                    }
                    Ok(Some((entries, (before, outcomes))))
                }
            };
            Result::<_>::Ok(stream::try_unfold((head.unwrap_or_default(), HashMap::new()), next))
        };
        Ok(stream::iter(anchors).map(chain).try_flatten().boxed())
    }
}
