//! The fields that every row has, and that `*` leaves out.

use crate::{Field, FieldId, Type};

/// The discriminants are the stored field ids.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SystemField {
    ValidFrom = 1,
    ValidTo = 2,
    SystemFrom = 3,
    SystemTo = 4,
    Commit = 5,
    Principal = 6,
    Tenant = 7,
    Classification = 8,
    Source = 9,
    Collector = 10,
    Confidence = 11,
    /// Not for users: an update or a delete reads it to say what it closes.
    Version = 12,
}

impl SystemField {
    pub const ALL: [Self; 12] = [
        Self::ValidFrom,
        Self::ValidTo,
        Self::SystemFrom,
        Self::SystemTo,
        Self::Commit,
        Self::Principal,
        Self::Tenant,
        Self::Classification,
        Self::Source,
        Self::Collector,
        Self::Confidence,
        Self::Version,
    ];

    pub fn id(self) -> FieldId {
        FieldId(self as u32)
    }

    pub fn with_id(id: FieldId) -> Option<Self> {
        Self::ALL.into_iter().find(|field| field.id() == id)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|field| field.name() == name)
    }

    /// The one whose name this is, but for case and one slip of the hand. `_score` and `_comment` are further from any.
    pub fn nearly_named(name: &str) -> Option<Self> {
        let name = name.starts_with('_').then(|| name.to_lowercase())?;
        let is_near = |own: &str| own.len().abs_diff(name.len()) <= 1 && strsim::osa_distance(own, &name) <= 1;
        Self::ALL.into_iter().find(|field| is_near(field.name()))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ValidFrom => "_valid_from",
            Self::ValidTo => "_valid_to",
            Self::SystemFrom => "_system_from",
            Self::SystemTo => "_system_to",
            Self::Commit => "_commit",
            Self::Principal => "_principal",
            Self::Tenant => "_tenant",
            Self::Classification => "_classification",
            Self::Source => "_source",
            Self::Collector => "_collector",
            Self::Confidence => "_confidence",
            Self::Version => "_version",
        }
    }

    pub fn field(self) -> Field {
        let ty = match self {
            Self::ValidFrom | Self::ValidTo | Self::SystemFrom | Self::SystemTo => Type::Timestamptz,
            Self::Commit | Self::Version => Type::Int,
            Self::Confidence => Type::Float,
            Self::Principal | Self::Tenant | Self::Classification | Self::Source | Self::Collector => Type::String,
        };
        Field::new(self.id(), self.name(), ty)
    }

    /// Whether an insert may give its value.
    pub fn may_be_given(self) -> bool {
        use SystemField::{Classification, Collector, Confidence, Source, ValidFrom, ValidTo};
        matches!(self, ValidFrom | ValidTo | Classification | Source | Collector | Confidence)
    }

    /// Whether a flushed segment has a column for it.
    pub fn is_stored(self) -> bool {
        !matches!(self, Self::SystemTo | Self::Version)
    }

    /// Whether a closure changes it in the fragments that it leaves.
    pub fn follows_closures(self) -> bool {
        matches!(self, Self::ValidFrom | Self::ValidTo | Self::SystemFrom | Self::SystemTo)
    }
}
