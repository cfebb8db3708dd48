//! Garbage collection: a file is deleted once no branch refers to it and nothing on the node has it pinned.

use std::collections::HashSet;

use quire_model::Result;
use quire_store::layout;

use crate::Indexer;

/// A collection starts again if a branch comes or goes during it.
const TRIES: usize = 5;

impl Indexer {
    pub async fn collect_or_warn(&self) {
        if let Err(cause) = self.collect().await {
            tracing::warn!(%cause, "unused files stay for now");
        }
    }

    pub(crate) async fn collect(&self) -> Result<()> {
        for _ in 0..TRIES {
            // Only when a file has lost its last pin can there be more garbage.
            self.pin_what_branches_need().await?;
            let (catalog, pins) = (self.catalog.current(), &self.files.pins);
            let state = Some((pins.releases(), catalog.version));
            if *self.collected.lock() == state {
                return Ok(());
            }
            // A listed file was pinned before it was written. If that pin has ended by the next line, then whatever
            // came to refer to the file is in its branch by now, and is pinned again by the line after.
            let listed = self.files.objects.list(layout::BRANCHES).await?;
            let mut needed = pins.paths();
            self.pin_what_branches_need().await?;
            needed.extend(pins.paths());
            // A branch made meanwhile may need files that its source has let go since.
            if self.catalog.current().branches().collect::<HashSet<_>>() != catalog.branches().collect() {
                continue;
            }
            for path in listed.iter().filter(|path| layout::origin(path).is_some() && !needed.contains(*path)) {
                self.files.objects.delete(path).await?;
            }
            *self.collected.lock() = state;
            break;
        }
        Ok(())
    }

    /// The node's copy of a branch pins all that its latest snapshot refers to.
    async fn pin_what_branches_need(&self) -> Result<()> {
        for branch in self.catalog.current().branches() {
            match self.branches.snapshot(branch).await {
                Err(cause) if self.catalog.current().has_branch(branch) => return Err(cause),
                _ => {}
            }
        }
        self.branches.forget_dropped(&self.catalog.current());
        Ok(())
    }
}
