//! Strikes the Nth call to the disks or the store, for every N of a short history.
//!
//! Afterwards the power is cut. Each acknowledged write must then be there once, each refused one absent, and one
//! whose outcome was unknown whole or absent.

use std::collections::BTreeSet;

use quire_model::Code;

use crate::machine::{Fault, Machine};
use crate::node::{Running, run, seed, tiny_limits};

/// What the tables hold: `None` if there is no such table.
type Tables = [Option<Vec<i64>>; 3];
type Effect = fn(&mut Tables);
const NAMES: [(&str, &str); 3] = [("main", "t"), ("main", "u"), ("b", "t")];

/// Each statement, with what it does. Table `t` has no key, so a write that was applied twice would show.
const HISTORY: &[(&str, Effect)] = &[
    ("DEFINE TABLE IF NOT EXISTS t (n int)", |[t, ..]| *t = Some(t.take().unwrap_or_default())),
    ("INSERT INTO t VALUES (1), (2)", |[t, ..]| t.iter_mut().for_each(|t| t.extend([1, 2]))),
    ("FLUSH", |_| {}),
    ("INSERT INTO t SELECT value FROM generate_series(10, 18)", |[t, ..]| t.iter_mut().for_each(|t| t.extend(10..=18))),
    ("UPDATE t SET n = n + 100 WHERE n IN (2, 11)", |[t, ..]| {
        t.iter_mut().flatten().filter(|n| [2, 11].contains(n)).for_each(|n| *n += 100)
    }),
    ("restart", |_| {}),
    ("CREATE TABLE u AS SELECT n FROM t WHERE n < 12", |[t, u, _]| {
        *u = t.clone().map(|t| t.into_iter().filter(|n| *n < 12).collect())
    }),
    ("DELETE FROM t WHERE n % 2 = 1", |[t, ..]| t.iter_mut().for_each(|t| t.retain(|n| n % 2 == 0))),
    ("FLUSH", |_| {}),
    ("INSERT INTO t VALUES (3)", |[t, ..]| t.iter_mut().for_each(|t| t.push(3))),
    ("DEFINE BRANCH b", |[t, _, b]| b.clone_from(t)),
    ("BEGIN; DELETE FROM t WHERE n = 10; INSERT INTO t VALUES (4); COMMIT", |[t, ..]| {
        t.iter_mut().for_each(|t| *t = t.iter().copied().filter(|n| *n != 10).chain([4]).collect())
    }),
    ("COMPACT", |_| {}),
    ("USE BRANCH b; DELETE FROM t WHERE n > 12", |[.., b]| b.iter_mut().for_each(|b| b.retain(|n| *n <= 12))),
    ("DEFINE BRANCH c FROM b AS OF COMMIT 2; DROP BRANCH c", |_| {}),
    ("USE BRANCH b; COMPACT", |_| {}),
];

/// Returns the states that the acknowledgements allow.
async fn play(machine: &Machine) -> BTreeSet<Tables> {
    let (mut node, mut possible) =
        (Running::start(machine, tiny_limits()).await.ok(), BTreeSet::from([Tables::default()]));
    for (statement, effect) in HISTORY {
        let outcome = match &node {
            Some(running) if *statement != "restart" => {
                running.connect().attempt_all(statement).await.map(drop).map_err(|refusal| refusal.code)
            }
            _ => Err(Code::Unavailable),
        };
        let after = possible.iter().cloned().map(|mut tables| {
            effect(&mut tables);
            tables.iter_mut().flatten().for_each(|rows| rows.sort_unstable());
            tables
        });
        match outcome {
            Ok(()) => possible = after.collect(),
            Err(Code::OutcomeUnknown) => possible.extend(after.collect::<Vec<_>>()),
            Err(code) => assert!(![Code::Damaged, Code::Internal].contains(&code), "{statement}: {code:?}"),
        }
        if *statement == "restart" {
            // As a killed process does, it leaves what it wrote in the system's cache, synced or not.
            if let Some(running) = node {
                running.node.stop(false).await;
            }
            node = Running::start(machine, tiny_limits()).await.ok();
        }
    }
    match node {
        Some(running) => running.cut_power().await,
        None => machine.cut_power(),
    }
    possible
}

async fn stored(machine: &Machine, trial: &str) -> Tables {
    machine.state.lock().fault = None;
    let node = Running::start(machine, tiny_limits()).await.unwrap_or_else(|refusal| panic!("{trial}: {refusal}"));
    let mut tables = Tables::default();
    for ((branch, name), table) in NAMES.iter().zip(&mut tables) {
        match node.connect().attempt_all(&format!("USE BRANCH {branch}; SELECT n FROM {name} ORDER BY n")).await {
            Ok(rows) => *table = Some(rows.iter().map(|n| n.parse().unwrap()).collect()),
            Err(refusal) => {
                assert!([Code::UnknownTable, Code::UnknownDatabase].contains(&refusal.code), "{trial}: {refusal}")
            }
        }
        let history = format!("USE BRANCH {branch}; SELECT sum(n) FROM {name} FOR SYSTEM_TIME ALL FOR VALID_TIME ALL");
        assert_eq!(node.connect().attempt_all(&history).await.is_ok(), table.is_some(), "{trial}: {history}");
    }
    node.connect().run("DEFINE TABLE afterwards (n int); INSERT INTO afterwards VALUES (1); FLUSH").await;
    node.cut_power().await;
    tables
}

/// With a shared store, the node's WAL is lost too before the tables are read. There a node waits out each fault, so
/// the seed picks one call in five.
fn strike_every_call(fault: Fault, is_shared: bool) {
    run(async move {
        let (mut outcomes, stride) = (BTreeSet::new(), if is_shared { 5 } else { 1 });
        for call in (1 + seed() % stride..).step_by(stride as usize) {
            let (machine, trial) = (Machine::new(), format!("{fault:?} at call {call}"));
            machine.state.lock().fault = Some((call, fault));
            machine.state.lock().is_shared = is_shared;
            let possible = play(&machine).await;
            if is_shared {
                machine.lose_folder("wal");
            }
            let was_struck = machine.state.lock().calls >= call;
            let stored = stored(&machine, &trial).await;
            assert!(possible.contains(&stored), "{trial}: {stored:?} is not among {possible:?}");
            if !was_struck {
                assert_eq!(stored, [vec![3, 4, 12, 14, 16, 18, 102], vec![1, 10], vec![3, 10, 12]].map(Some));
                break;
            }
            outcomes.insert(stored);
        }
        assert!(outcomes.len() >= 6, "the faults should have struck every write: {outcomes:?}");
    });
}

#[test]
fn no_acknowledged_write_is_lost_to_a_failed_call() {
    strike_every_call(Fault::Refused, false);
}

#[test]
fn no_write_is_doubled_or_lost_with_its_reply() {
    strike_every_call(Fault::ReplyLost, false);
}

#[test]
fn no_acknowledged_write_is_lost_to_a_power_cut() {
    strike_every_call(Fault::PowerCut, false);
}

#[test]
fn a_shared_store_alone_has_each_acknowledged_write_after_a_lost_reply() {
    strike_every_call(Fault::ReplyLost, true);
}

#[test]
fn a_shared_store_alone_has_each_acknowledged_write_after_a_power_cut() {
    strike_every_call(Fault::PowerCut, true);
}

#[test]
fn a_full_disk_refuses_writes_loses_nothing_and_recovers_when_there_is_room() {
    run(async {
        for durability in ["sync", "async"] {
            let machine = Machine::new();
            let node = Running::start(&machine, tiny_limits()).await.unwrap();
            let (db, mut acknowledged) = (node.connect(), 0);
            db.run(&format!("DEFINE TABLE t (n int); SET durability = '{durability}'")).await;
            machine.state.lock().is_full = true;
            while acknowledged < 100 && db.attempt("INSERT INTO t VALUES (1)").await.is_ok() {
                acknowledged += 1;
            }
            for statement in ["INSERT INTO t VALUES (1)", "INSERT INTO t SELECT * FROM range(100)", "FLUSH"] {
                assert_eq!(db.refusal(statement).await, "53100", "{statement}");
            }
            let wide = format!("DEFINE TABLE wide (s string DEFAULT '{}')", "x".repeat(300_000));
            assert_eq!(db.refusal(&wide).await, "53100");
            assert_eq!(db.run("SELECT count(*) FROM t").await, [acknowledged.to_string()]);
            machine.state.lock().is_full = false;
            db.run(&format!("{wide}; INSERT INTO t VALUES (1); FLUSH")).await;
            assert_eq!(
                node.crash().await.connect().run("SELECT count(*) FROM t").await,
                [(acknowledged + 1).to_string()]
            );
        }
    });
}

#[test]
fn a_changed_byte_in_any_object_is_never_answered_from() {
    run(async {
        let machine = Machine::new();
        let node = Running::start(&machine, tiny_limits()).await.unwrap();
        node.connect()
            .run("DEFINE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1), (2); DELETE FROM t WHERE k = 2; FLUSH")
            .await;
        node.cut_power().await;
        let whole = machine.state.lock().objects.clone();
        assert_eq!(whole.len(), 6, "a manifest, closures, and two segments with their keys");
        for (path, contents) in &whole {
            let mut changed = contents.to_vec();
            changed[contents.len() / 2] ^= 1;
            machine.state.lock().objects = whole.clone().into_iter().chain([(path.clone(), changed.into())]).collect();
            let read = async {
                Running::start(&machine, tiny_limits())
                    .await?
                    .connect()
                    .attempt("SELECT k FROM t WHERE k = 1 AS OF COMMIT 3")
                    .await
            };
            let refusal = read.await.unwrap_err();
            assert!(refusal.code == Code::Damaged && refusal.message.contains(path), "{path}: {refusal}");
            machine.cut_power();
        }
    });
}

#[test]
fn a_node_that_has_lost_its_catalog_or_its_wal_does_not_start() {
    run(async {
        for folder in ["raft", "wal"] {
            let machine = Machine::new();
            let node = Running::start(&machine, tiny_limits()).await.unwrap();
            node.connect()
                .run("DEFINE TABLE t (n int); INSERT INTO t VALUES (1); FLUSH; INSERT INTO t VALUES (2)")
                .await;
            node.cut_power().await;
            machine.lose_folder(folder);
            let refusal = Running::start(&machine, tiny_limits()).await.err().unwrap();
            assert!(refusal.code == Code::Damaged && refusal.message.contains(folder), "{refusal}");
            assert_eq!(machine.count(".parquet"), 1);
        }
    });
}
