//! Compaction, garbage collection, and what branches share.

use std::time::Duration;

use futures::TryStreamExt;
use quire_writer::Limits;

use crate::machine::Machine;
use crate::node::{Client, Running, eventually, run, tiny_limits, usual_limits};

async fn with_rows(machine: &Machine, limits: Limits, rows: u32) -> (Running, Client) {
    let node = Running::start(machine, limits).await.unwrap();
    let db = node.connect();
    db.run(&format!(
        "DEFINE TABLE t (k int PRIMARY KEY, n int); INSERT INTO t SELECT value, 0 FROM range({rows}); FLUSH"
    ))
    .await;
    (node, db)
}

fn stored_bytes(machine: &Machine) -> usize {
    machine.state.lock().objects.values().map(|contents| contents.len()).sum()
}

#[test]
fn files_level_off_in_the_background_while_writes_go_on() {
    run(async {
        let machine = Machine::new();
        machine.state.lock().index_every = Some(Duration::from_millis(5));
        let (_node, db) = with_rows(&machine, usual_limits(), 10).await;
        for step in 0..60 {
            db.run(&format!("UPDATE t SET n = n + 1 WHERE k = {}; FLUSH", step % 10)).await;
        }
        eventually(|| {
            let bounds = [(".parquet", 6), (".internal", 3), (".closures", 9)];
            bounds.iter().all(|(kind, most)| machine.count(kind) <= *most) && machine.count(".manifest") == 1
        })
        .await;
        assert_eq!(db.run("SELECT min(n), max(n), count(*) FROM t").await, ["6 6 10"]);
        assert_eq!(db.run("SELECT count(*) FROM t FOR VALID_TIME ALL").await, ["70"]);
        assert_eq!(db.run("WAIT FOR INDEXER; SELECT head, indexed FROM system.branches").await, ["62 62"]);
    });
}

#[test]
fn once_it_is_compacted_the_present_reads_no_history() {
    run(async {
        let mut bytes_read = Vec::new();
        for updates in [1, 8] {
            let machine = Machine::new();
            let (node, db) = with_rows(&machine, usual_limits(), 2000).await;
            db.run(&format!("{}FLUSH; WAIT FOR INDEXER", "UPDATE t SET n = k; ".repeat(updates))).await;
            let (db, before) = (node.crash().await.connect(), machine.state.lock().object_bytes_read);
            assert_eq!(db.run("SELECT sum(n) FROM t").await, ["1999000"]);
            assert_eq!(db.run("SELECT n FROM t WHERE k = 7").await, ["7"]);
            bytes_read.push(machine.state.lock().object_bytes_read - before);
        }
        assert!(bytes_read[1] < bytes_read[0] * 11 / 10, "{bytes_read:?}");
    });
}

#[test]
fn a_long_query_and_a_transaction_keep_their_files_until_they_end() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_rows(&machine, tiny_limits(), 40).await;
        let (query, other) = (db.start("SELECT k FROM t").await.unwrap(), node.connect());
        db.run("DEFINE TABLE u (n int); INSERT INTO u VALUES (1); FLUSH").await;
        other.run("BEGIN; SELECT 1").await;
        db.run("UPDATE u SET n = 2; DROP TABLE t; COMPACT").await;
        let rows: Vec<_> = query.batches.try_collect().await.unwrap();
        assert_eq!(rows.iter().map(|batch| batch.num_rows()).sum::<usize>(), 40);
        assert_eq!(other.run("SELECT n FROM u").await, ["1"]);
        other.run("COMMIT; WAIT FOR INDEXER").await;
        assert_eq!(machine.count(".parquet"), 2, "the present and the past of u");
    });
}

#[test]
fn a_branch_copies_nothing_and_dropping_it_frees_what_only_it_used() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_rows(&machine, usual_limits(), 3000).await;
        db.run("UPDATE t SET n = 1; FLUSH").await;
        let (segments, read) = (machine.count(".parquet"), machine.state.lock().object_bytes_read);
        db.run("DEFINE BRANCH b; DEFINE BRANCH early AS OF COMMIT 2").await;
        assert!(machine.state.lock().object_bytes_read - read < 5000, "only the commit's time is looked up");
        db.run("USE BRANCH b; WAIT FOR INDEXER").await;
        assert_eq!(machine.count(".parquet"), segments);
        db.run("UPDATE t SET n = 2; COMPACT; USE BRANCH main; COMPACT").await;
        let (node, with_branches) = (node.crash().await, stored_bytes(&machine));
        let db = node.connect();
        for (branch, sum) in [("early", "0"), ("b", "6000"), ("main", "3000")] {
            assert_eq!(db.run(&format!("USE BRANCH {branch}; SELECT sum(n) FROM t")).await, [sum]);
        }
        db.run("DROP BRANCH b; DROP BRANCH early; WAIT FOR INDEXER").await;
        assert!(stored_bytes(&machine) < with_branches / 2);
        assert_eq!((machine.count(".parquet"), machine.count(".manifest")), (2, 1));
        eventually(|| machine.count(".wal") == 2).await;
        assert_eq!(node.crash().await.connect().run("SELECT count(*) FROM t FOR VALID_TIME ALL").await, ["6000"]);
    });
}

#[test]
fn a_branch_that_a_connection_or_a_transaction_is_in_cannot_be_dropped() {
    run(async {
        let (node, db) = with_rows(&Machine::new(), usual_limits(), 1).await;
        let other = node.connect();
        db.run("DEFINE BRANCH b").await;
        for enters in ["USE BRANCH b", "BEGIN; SELECT * FROM t; USE BRANCH main"] {
            other.run(enters).await;
            assert_eq!(db.refusal("DROP BRANCH b").await, "55006");
        }
        other.run("COMMIT").await;
        db.run("DROP BRANCH b").await;
    });
}

#[test]
fn a_dropped_table_frees_a_full_disk() {
    run(async {
        let machine = Machine::new();
        let (_node, db) = with_rows(&machine, usual_limits(), 100).await;
        machine.state.lock().is_full = true;
        db.run("DROP TABLE t; WAIT FOR INDEXER").await;
        assert_eq!(machine.count(".parquet"), 0);
    });
}

#[test]
fn segments_get_a_file_for_a_later_unique_index() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_rows(&machine, usual_limits(), 100).await;
        db.run("UPDATE t SET n = k; FLUSH; ALTER TABLE t ADD UNIQUE (n); WAIT FOR INDEXER").await;
        let db = node.crash().await.connect();
        let before = machine.count(".keys");
        assert_eq!(before, 2 * machine.count(".parquet") + machine.count(".internal"));
        assert_eq!(db.refusal("INSERT INTO t VALUES (100, 7)").await, "23505");
    });
}

#[test]
fn an_answer_about_the_past_outlives_a_crash_and_a_clock_that_goes_back() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_rows(&machine, usual_limits(), 1).await;
        db.run("SET durability = 'async'; INSERT INTO t VALUES (1, 0)").await;
        machine.state.lock().clock += 7_200_000_000;
        const QUERY: &str = "SELECT count(*) FROM t AS OF '2027-01-15 09:00'";
        assert_eq!(db.run(QUERY).await, ["2"]);
        machine.state.lock().clock -= 7_200_000_000;
        assert_eq!(node.crash().await.connect().run(&format!("INSERT INTO t VALUES (2, 0); {QUERY}")).await, ["2"]);
    });
}
