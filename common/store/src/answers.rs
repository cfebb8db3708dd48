//! What recent requests have committed, so that one which is sent again, even to a later writer, applies once.

use std::collections::BTreeMap;

use quire_proto::{Answers, Commit, CommitReply, Roster};

pub fn reply_to(commit: &Commit) -> CommitReply {
    let first_version = commit.changes.first().map_or(0, |change| change.first_version);
    let (commit, time) = commit.stamp.as_ref().map_or((0, 0), |stamp| (stamp.commit, stamp.time));
    CommitReply { commit, time, first_version }
}

/// Notes the commit's request, and forgets those that its session has done with.
pub fn note(all: &mut BTreeMap<u64, Answers>, commit: &Commit) {
    let Some(request) = commit.request else { return };
    let answers = all.entry(request.session).or_default();
    answers.least = answers.least.max(request.least);
    answers.replies.insert(request.number, reply_to(commit));
    answers.replies = answers.replies.split_off(&answers.least);
}

/// No writer takes a request of a session that has ended.
pub fn forget_ended(all: &mut BTreeMap<u64, Answers>, roster: &Roster) {
    all.retain(|session, _| !roster.has_ended(*session));
}
