//! What a roster says of its nodes.

use crate::{Member, Role, Roster};

impl Role {
    pub const ALL: [Self; 4] = [Self::Coordinator, Self::Writer, Self::Reader, Self::Indexer];

    pub fn word(self) -> &'static str {
        match self {
            Self::Coordinator => "coordinator",
            Self::Writer => "writer",
            Self::Reader => "reader",
            Self::Indexer => "indexer",
        }
    }
}

impl Member {
    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role.into())
    }

    /// Whether it uses the catalog and the store's files, which a mere coordinator does not.
    pub fn works_on_data(&self) -> bool {
        self.roles().any(|role| role != Role::Coordinator)
    }
}

impl Roster {
    pub fn live(&self) -> impl Iterator<Item = &Member> {
        self.members.values().filter(|member| member.is_live)
    }

    pub fn serving(&self, role: Role) -> impl Iterator<Item = &Member> {
        self.live().filter(move |member| member.serves && member.has(role))
    }

    /// A session that is later than this roster has not.
    pub fn has_ended(&self, session: u64) -> bool {
        session <= self.last_session && !self.live().any(|member| member.session == session)
    }

    pub fn branch_count(&self, writer: &str) -> usize {
        self.assignments.values().filter(|assigned| assigned.writer == writer).count()
    }

    /// The indexer that does a branch's lazy work. Two at once would only waste some of it.
    pub fn indexer_of(&self, branch: u64) -> Option<&Member> {
        let (place, count) = (branch.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32, self.serving(Role::Indexer).count());
        self.serving(Role::Indexer).nth(place as usize % count.max(1))
    }
}
