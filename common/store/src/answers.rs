//! What recent requests have committed, so that one which is sent again, even to a later writer, applies once.

use std::collections::BTreeMap;

use quire_proto::{Answers, Commit, Roster, Stamp};

/// Notes the commit's request, and forgets those that its session has done with.
pub fn note(all: &mut BTreeMap<u64, Answers>, commit: &Commit) {
    let Some((request, stamp)) = commit.request.zip(commit.stamp.as_ref()) else { return };
    let answers = all.entry(request.session).or_default();
    answers.least = answers.least.max(request.least);
    answers.stamps.insert(request.number, Stamp { provenance: None, ..*stamp });
    answers.stamps = answers.stamps.split_off(&answers.least);
}

/// No writer takes a request of a session that has ended.
pub fn forget_ended(all: &mut BTreeMap<u64, Answers>, roster: &Roster) {
    all.retain(|session, _| !roster.has_ended(*session));
}
