//! How objects are named: `branches/<branch>/<epoch>-<random>.<kind>`.
//!
//! A writer accepts new files only from its own epoch. So a file of an earlier epoch that nothing refers to is garbage.

use quire_model::{BranchId, Epoch};

pub const BRANCHES: &str = "branches";

pub fn new_path(branch: BranchId, epoch: Epoch, kind: &str) -> String {
    format!("{BRANCHES}/{branch}/{epoch}-{:032x}.{kind}", rand::random::<u128>())
}

/// Who wrote the object, if the path is one of ours.
pub fn origin(path: &str) -> Option<(BranchId, Epoch)> {
    let (branch, name) = path.strip_prefix(BRANCHES)?.strip_prefix('/')?.split_once('/')?;
    Some((BranchId(branch.parse().ok()?), Epoch(name.split_once('-')?.0.parse().ok()?)))
}
