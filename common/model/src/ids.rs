//! Identifiers. None is ever reused.

use std::fmt;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id!(BranchId(u64));
id!(TableId(u64));
id!(
    /// Names a field within its table, whatever it is called.
    FieldId(u32)
);
id!(
    /// A commit's place in its branch. Numbers rise, and may skip.
    CommitId(u64)
);
id!(
    /// One start of a branch's writer. Epochs rise, and are unique across branches.
    Epoch(u64)
);
id!(
    /// Names a version within its table: the epoch that wrote it, then a count. So two branches never give the same id.
    VersionId(u64)
);

impl VersionId {
    const COUNT_BITS: u32 = 37;
    /// Until its commit, a transaction numbers its rows of each table from here. No epoch gets this far.
    pub const PROVISIONAL: u64 = (1 << 63) - (1 << Self::COUNT_BITS);

    /// The first of `count` ids, after the `used` that the epoch has given out in a table. `None` if they run out.
    pub fn allot(epoch: Epoch, used: u64, count: u64) -> Option<Self> {
        let fits = used.checked_add(count)? <= 1 << Self::COUNT_BITS && epoch.0 < Self::PROVISIONAL >> Self::COUNT_BITS;
        fits.then(|| Self((epoch.0 << Self::COUNT_BITS) + used))
    }
}

impl FieldId {
    pub fn all(stored: &[u32]) -> Vec<Self> {
        stored.iter().copied().map(Self).collect()
    }

    pub fn stored(ids: &[Self]) -> Vec<u32> {
        ids.iter().map(|id| id.0).collect()
    }
}
