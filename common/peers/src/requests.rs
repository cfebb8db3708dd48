//! Ids for commits, by which a writer knows one that is sent again.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use quire_proto::RequestId;

/// The last number given out, and those that may still be sent.
#[derive(Default)]
pub(crate) struct Requests(Mutex<(u64, BTreeSet<u64>)>);

pub(crate) struct Open<'a> {
    pub id: RequestId,
    requests: &'a Requests,
}

impl Requests {
    pub fn open(&self, session: u64) -> Open<'_> {
        let (last, open) = &mut *self.0.lock();
        *last += 1;
        open.insert(*last);
        Open { id: RequestId { session, number: *last, least: *open.first().unwrap_or(last) }, requests: self }
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.requests.0.lock().1.remove(&self.id.number);
    }
}
