//! The indexer role: the lazy phase, which never changes a source row and never delays a commit.
//!
//! Its one job is the sweep at a node's start, which deletes what crashes and dropped tables left in the store.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use quire_model::{BranchId, Epoch, Result};
use quire_proto::Writer;
use quire_store::objects::Objects;
use quire_store::{BranchCopy, CatalogCopy, layout};

pub struct Indexer {
    pub catalog: CatalogCopy,
    pub writer: Arc<dyn Writer>,
    pub objects: Arc<dyn Objects>,
}

impl Indexer {
    /// Deletes the files of dropped branches, and those of earlier epochs that no snapshot refers to. Nothing can come
    /// to refer to them. No query may be running on an older snapshot. Returns how many it deleted.
    pub async fn sweep(&self) -> Result<usize> {
        let mut branches: BTreeMap<BranchId, Vec<(Epoch, String)>> = BTreeMap::new();
        for path in self.objects.list(layout::BRANCHES).await? {
            if let Some((branch, epoch)) = layout::origin(&path) {
                branches.entry(branch).or_default().push((epoch, path));
            }
        }
        let (catalog, mut deleted) = (self.catalog.current(), 0);
        for (branch, mut files) in branches.into_iter().filter(|(branch, _)| branch.0 < catalog.next_id) {
            if catalog.has_branch(branch) {
                let snapshot = BranchCopy::new(branch, self.writer.clone()).snapshot().await?;
                let used: HashSet<_> = snapshot.paths(|table| catalog.table_with(branch, table).is_some()).collect();
                files.retain(|(epoch, path)| *epoch < snapshot.epoch && !used.contains(path.as_str()));
            }
            for (_, path) in files {
                self.objects.delete(&path).await?;
                deleted += 1;
            }
        }
        Ok(deleted)
    }
}
