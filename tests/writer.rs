//! What the writer promises beyond single statements: group commit, bounds, flushes, numbers and times.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use quire_writer::Limits;

use crate::machine::Machine;
use crate::node::{Client, Running, eventually, run, tiny_limits, usual_limits};

async fn with_table(machine: &Machine, limits: Limits) -> (Running, Client) {
    let node = Running::start(machine, limits).await.unwrap();
    let db = node.connect();
    db.run("DEFINE TABLE t (k int PRIMARY KEY, s string)").await;
    (node, db)
}

async fn last_commit(db: &Client, write: &str) -> u64 {
    db.run(&format!("{write}; SELECT last_commit_id()")).await[0].parse().unwrap()
}

#[test]
fn waiting_commits_share_an_fsync_stay_unseen_until_it_ends_and_are_refused_past_the_bound() {
    run(async {
        let machine = Machine::new();
        let (_node, db) = with_table(&machine, Limits { queue_bytes: 20 * (16 << 10), ..usual_limits() }).await;
        let (stall, syncs_before) = (machine.stall.write().await, machine.state.lock().syncs);
        let statements: Vec<_> = (0..30).map(|k| format!("INSERT INTO t (k) VALUES ({k})")).collect();
        let mut inserts: FuturesUnordered<_> = statements.iter().map(|statement| db.attempt(statement)).collect();
        for _ in 20..30 {
            assert_eq!(inserts.next().await.unwrap().unwrap_err().code.sqlstate(), "53000");
        }
        assert_eq!(db.run("SELECT count(*) FROM t").await, ["0"]);
        drop(stall);
        assert!(inserts.all(async |outcome| outcome.is_ok()).await);
        assert_eq!(db.run("SELECT count(*) FROM t").await, ["20"]);
        assert!(machine.state.lock().syncs - syncs_before <= 2);
    });
}

#[test]
fn an_async_commit_is_acknowledged_first_and_its_number_is_not_reused_if_it_is_lost() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_table(&machine, usual_limits()).await;
        db.run("SET durability = 'async'").await;
        let syncs_before = machine.state.lock().syncs;
        db.run("INSERT INTO t (k) VALUES (1)").await;
        eventually(|| machine.state.lock().syncs > syncs_before).await;
        let stall = machine.stall.write().await;
        let lost = last_commit(&db, "INSERT INTO t (k) VALUES (2)").await;
        assert_eq!(db.run("SELECT count(*) FROM t").await, ["2"]);
        machine.cut_power();
        drop(stall);
        let node = node.crash().await;
        assert_eq!(node.connect().run("SELECT k FROM t").await, ["1"]);
        assert!(last_commit(&node.connect(), "INSERT INTO t (k) VALUES (3)").await > lost);
    });
}

#[test]
fn a_failed_fsync_stops_the_writer() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_table(&machine, usual_limits()).await;
        machine.state.lock().fails_syncs = true;
        assert_eq!(db.refusal("INSERT INTO t (k) VALUES (1)").await, "40003");
        assert!(node.node.failed().await.message.contains(".wal"));
        assert_eq!(db.refusal("INSERT INTO t (k) VALUES (2)").await, "57P03");
        assert_eq!(db.refusal("SELECT * FROM t").await, "57P03");
    });
}

#[test]
fn the_tail_is_flushed_by_size_and_by_age_and_the_wal_is_trimmed() {
    run(async {
        let small = Limits { wal_file_bytes: 1, ..usual_limits() };
        for limits in [Limits { flush_bytes: 4000, ..small }, Limits { flush_age: Duration::from_millis(40), ..small }]
        {
            let machine = Machine::new();
            let (_node, db) = with_table(&machine, limits).await;
            db.run("INSERT INTO t VALUES (1, ''); INSERT INTO t VALUES (2, repeat('x', 4000))").await;
            // One file is Raft's, and the branch always keeps its last.
            eventually(|| machine.count(".parquet") > 0 && machine.count(".wal") == 2).await;
            assert_eq!(db.run("SELECT k, length(s) FROM t ORDER BY k").await, ["1 0", "2 4000"]);
        }
    });
}

#[test]
fn a_large_write_bypasses_the_wal_and_leaves_nothing_if_it_is_refused() {
    run(async {
        let machine = Machine::new();
        let (_node, db) = with_table(&machine, tiny_limits()).await;
        assert_eq!(db.refusal("INSERT INTO t (k) SELECT value % 49 FROM range(50)").await, "23505");
        db.run("WAIT FOR INDEXER").await;
        assert!(machine.state.lock().objects.is_empty());
        db.run("INSERT INTO t (k) SELECT value FROM range(50)").await;
        assert_eq!(db.run("SELECT sum(row_count), count(*) > 1 FROM system.segments").await, ["50 true"]);
        assert_eq!(machine.count(".manifest"), 0);
    });
}

#[test]
fn commit_times_rise_when_the_clock_goes_back_even_across_a_restart() {
    run(async {
        let machine = Machine::new();
        let (mut node, _) = with_table(&machine, usual_limits()).await;
        for k in 0..4 {
            node.connect().run(&format!("INSERT INTO t (k) VALUES ({k})")).await;
            machine.state.lock().clock -= 3_600_000_000;
            if k == 1 {
                node = node.crash().await;
            }
        }
        assert_eq!(node.connect().run("SELECT k FROM t ORDER BY _system_from, k DESC").await, ["0", "1", "2", "3"]);
    });
}

#[test]
fn a_read_by_key_and_a_narrow_scan_leave_most_segments_unread() {
    run(async {
        let machine = Machine::new();
        let (mut node, db) = with_table(&machine, tiny_limits()).await;
        db.run("INSERT INTO t SELECT value, md5(value::string) FROM range(140); FLUSH").await;
        let plan = db.run("EXPLAIN SELECT s FROM t WHERE k > 137").await.join("\n");
        assert!(plan.contains("via scan, skipping") && !plan.contains("skipping 0 of"), "{plan}");
        let mut bytes_read = Vec::new();
        for query in ["SELECT count(s) FROM t WHERE k = 70", "SELECT count(s) FROM t WHERE k + 0 = 70"] {
            node = node.crash().await;
            let before = machine.state.lock().object_bytes_read;
            assert_eq!(node.connect().run(query).await, ["1"]);
            bytes_read.push(machine.state.lock().object_bytes_read - before);
        }
        assert!(bytes_read[0] * 5 < bytes_read[1], "{bytes_read:?}");
    });
}

#[test]
fn a_few_rows_come_whole_from_any_chunks_of_a_column() {
    run(async {
        let (_node, db) = with_table(&Machine::new(), usual_limits()).await;
        let value = |key: u32| if key % 7 == 3 { "NULL".into() } else { format!("{key:04}").repeat(2000) };
        // Eight of these fill a chunk, and the last chunk is short.
        let values = "CASE WHEN value % 7 <> 3 THEN repeat(lpad(value::string, 4, '0'), 2000) END";
        db.run(&format!("INSERT INTO t SELECT value, {values} FROM range(100); FLUSH")).await;
        let sets = [vec![99], vec![7, 8, 9, 10], vec![0, 9, 50, 98], Vec::from_iter((0..100).step_by(3))];
        for keys in sets.iter().chain(&sets) {
            let query = format!("SELECT coalesce(s, 'NULL') FROM t WHERE k = ANY({keys:?}) ORDER BY k");
            assert!(db.run(&query).await == Vec::from_iter(keys.iter().map(|key| value(*key))), "{keys:?}");
        }
    });
}

#[test]
fn a_unique_value_is_checked_without_reading_the_rows() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_table(&machine, tiny_limits()).await;
        db.run("ALTER TABLE t ADD UNIQUE (s); INSERT INTO t SELECT value, value::string FROM range(40); FLUSH").await;
        let node = node.crash().await;
        machine.state.lock().objects.retain(|path, _| !path.ends_with(".parquet"));
        node.connect().run("INSERT INTO t VALUES (40, '40')").await;
        assert_eq!(node.connect().refusal("INSERT INTO t VALUES (41, '7')").await, "23505");
    });
}

#[test]
fn the_next_start_deletes_the_files_of_dropped_tables_and_databases() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_table(&machine, usual_limits()).await;
        db.run("INSERT INTO t (k) VALUES (1); CREATE TABLE gone AS SELECT 1 AS n; FLUSH; DROP TABLE gone").await;
        db.run("DEFINE DATABASE d; USE DATABASE d; CREATE TABLE u AS SELECT 1 AS n; FLUSH; RESET ALL; DROP DATABASE d")
            .await;
        assert_eq!(machine.count(".parquet"), 3);
        let node = node.crash().await;
        assert_eq!((machine.count(".parquet"), machine.count(".manifest"), machine.count(".wal")), (1, 1, 2));
        assert_eq!(node.connect().run("SELECT k FROM t").await, ["1"]);
    });
}

#[test]
fn a_definition_waits_for_the_async_commits_that_it_was_checked_against() {
    run(async {
        let (node, db) = with_table(&Machine::new(), usual_limits()).await;
        db.run("INSERT INTO t VALUES (1, 'a'), (2, 'a'); SET durability = 'async'").await;
        db.run("DELETE FROM t WHERE k = 2; ALTER TABLE t ADD UNIQUE (s)").await;
        assert_eq!(node.crash().await.connect().run("SELECT k FROM t").await, ["1"]);
    });
}

#[test]
fn a_wal_that_is_lost_before_the_first_flush_is_damage() {
    run(async {
        let machine = Machine::new();
        let (node, db) = with_table(&machine, usual_limits()).await;
        db.run("INSERT INTO t (k) VALUES (1)").await;
        node.cut_power().await;
        machine.lose_folder("wal");
        assert_eq!(Running::start(&machine, usual_limits()).await.err().unwrap().code.sqlstate(), "XX001");
    });
}
