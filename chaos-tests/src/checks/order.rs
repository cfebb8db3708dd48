//! Strict serializability. The commit numbers name a serial order of the writes, so no search for one is needed.
//!
//! That order is replayed. Each transfer must have read the balances before it, each read must match the state after
//! some write, and whatever ended before another began must not come after it.

use std::collections::HashMap;

use super::{told, writes};
use crate::history::{ACCOUNTS, BRANCHES, Event, History, State, Stored, Work, weight};

pub(super) fn serializable(history: &History) -> Vec<String> {
    let Ok(stored) = &history.ending else { return Vec::new() };
    BRANCHES.into_iter().flat_map(|branch| of_branch(history, stored, branch)).collect()
}

fn of_branch(history: &History, stored: &[Stored], branch: &str) -> Vec<String> {
    let (writes, mut findings) = (writes(history), Vec::new());
    let (mut state, mut balances) = (State::default(), [0; ACCOUNTS]);
    // Writes have the odd places in the order, and the reads between them the even ones.
    let (mut states, mut placed) = (HashMap::from([(0, (0, state))]), Vec::new());
    for (held, place) in stored.iter().filter(|held| held.branch == branch).zip((1..).step_by(2)) {
        let write = writes.get(&(branch, held.id)).copied();
        if let Some(event @ Event { work: Work::Write { transfer: Some(transfer), .. }, .. }) = write {
            let before = transfer.accounts.map(|account| balances[account]);
            findings.extend((before != transfer.before).then(|| format!("{}, came after {before:?}", told(event))));
            transfer.accounts.into_iter().zip(transfer.after).for_each(|(account, after)| balances[account] = after);
        }
        let balances = (0..ACCOUNTS).map(|account| weight(account) * balances[account]).sum();
        state = State { rows: state.rows + held.rows, id_sum: state.id_sum + held.id * held.rows, balances };
        states.insert(state.rows, (place + 1, state));
        placed.extend(write.map(|event| (place, event)));
    }
    for event in history.events.iter().filter(|event| event.branch == branch) {
        let (Work::Read { state, .. } | Work::Past { state, .. }) = &event.work else { continue };
        match states.get(&state.rows).filter(|(_, known)| known == state) {
            Some((place, _)) if matches!(event.work, Work::Read { .. }) => placed.push((*place, event)),
            Some(_) => {}
            None => findings.push(format!("{}, is no state of the order", told(event))),
        }
    }
    findings.extend(against_time(placed));
    findings
}

/// Walks the order, and keeps the one that began last. Nothing after it in the order may have ended before that.
fn against_time(mut placed: Vec<(usize, &Event)>) -> Vec<String> {
    placed.sort_by_key(|(place, event)| (*place, event.time.start));
    let (mut latest, mut findings) = (None::<&Event>, Vec::new());
    for (_, event) in placed {
        // A write that was not acknowledged may take effect at any later time.
        if let Some(latest) = latest.filter(|latest| event.error.is_none() && event.time.end < latest.time.start) {
            findings.push(format!("{}, is ordered before the earlier {}", told(latest), told(event)));
        }
        latest = latest.filter(|latest| latest.time.start > event.time.start).or(Some(event));
    }
    findings
}
