//! Transactions that run at once are serializable, and conflict only where their rows do.

use std::time::Duration;

use futures::future::join_all;
use quire_model::{Code, Result};
use rand::prelude::*;

use crate::machine::Machine;
use crate::node::{Client, Running, eventually, run, seed, tiny_limits, usual_limits};

async fn number(db: &Client, query: &str) -> Result<i64> {
    Ok(db.attempt(query).await?[0].parse().unwrap())
}

/// Four clients each commit the work ten times, starting again after a conflict, while a fifth compacts.
async fn race<F>(node: &Running, work: impl Fn(Client, StdRng) -> F + Clone + Send + 'static)
where
    F: Future<Output = Result<()>> + Send,
{
    let clients = (0..4).map(|client| {
        let (db, work, mut random) = (node.connect(), work.clone(), StdRng::seed_from_u64(seed() * 10 + client));
        tokio::spawn(async move {
            let mut done = 0;
            while done < 10 {
                db.run("BEGIN").await;
                work(db.clone(), StdRng::from_rng(&mut random)).await.unwrap();
                match db.attempt("COMMIT").await {
                    Ok(_) => done += 1,
                    Err(refusal) => assert_eq!(refusal.code, Code::Conflict, "{refusal}"),
                }
            }
        })
    });
    let (clients, db) = (join_all(clients.collect::<Vec<_>>()), node.connect());
    let compacting = async {
        loop {
            db.run("COMPACT").await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! { ended = clients => ended.into_iter().for_each(|ended| ended.unwrap()), () = compacting => {} }
}

async fn started(setup: &str) -> (Running, Client, Client) {
    let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
    let (a, b) = (node.connect(), node.connect());
    a.run(setup).await;
    (node, a, b)
}

/// The answers of a query as of each commit, in order.
async fn at_each_commit(db: &Client, query: &str) -> Vec<i64> {
    let mut answers = Vec::new();
    for commit in db.run("SELECT commit_id FROM system.commits ORDER BY 1").await {
        answers.push(number(db, &format!("{query} AS OF COMMIT {commit}")).await.unwrap());
    }
    answers
}

#[test]
fn transfers_keep_the_total_and_overdraw_nobody() {
    run(async {
        let (node, db, _) =
            started("DEFINE TABLE t (k int PRIMARY KEY, n int); INSERT INTO t SELECT value, 10 FROM range(4)").await;
        race(&node, |db, mut random| async move {
            let (from, step) = (random.random_range(0..4), random.random_range(1..4));
            let balance = async |k| number(&db, &format!("SELECT n FROM t WHERE k = {k}")).await;
            let (to, had) = ((from + step) % 4, balance(from).await?);
            let (amount, other) = (had.min(7), balance(to).await?);
            db.attempt(&format!("UPSERT INTO t VALUES ({from}, {})", had - amount)).await?;
            db.attempt(&format!("UPDATE t SET n = {} WHERE k = {to}", other + amount)).await.map(drop)
        })
        .await;
        assert_eq!(at_each_commit(&db, "SELECT sum(abs(n)) FROM t").await, [40; 41]);
    });
}

#[test]
fn write_skew_never_empties_the_shift() {
    run(async {
        let (node, db, _) =
            started("DEFINE TABLE t (k int PRIMARY KEY, works bool); INSERT INTO t SELECT value, true FROM range(3)")
                .await;
        race(&node, |db, mut random| async move {
            let leaves = number(&db, "SELECT count(*) FROM t WHERE works").await? > 1;
            db.attempt(&format!("UPDATE t SET works = {} WHERE k = {}", !leaves, random.random_range(0..3)))
                .await
                .map(drop)
        })
        .await;
        assert_eq!(at_each_commit(&db, "SELECT count(*) FROM t WHERE works").await.into_iter().min(), Some(1));
    });
}

#[test]
fn a_phantom_is_a_conflict_and_a_hot_counter_loses_nothing() {
    run(async {
        let (node, db, _) = started("DEFINE TABLE seats (room int, n int); DEFINE TABLE hot (k int PRIMARY KEY, n int); INSERT INTO hot VALUES (0, 0)").await;
        race(&node, |db, mut random| async move {
            let room = random.random_range(0..2);
            let taken = number(&db, &format!("SELECT count(*) FROM seats WHERE room = {room}")).await?;
            db.attempt(&format!("INSERT INTO seats VALUES ({room}, {taken})")).await.map(drop)
        })
        .await;
        let ranks = "SELECT n, row_number() OVER (PARTITION BY room ORDER BY _commit) - 1 AS place FROM seats";
        assert_eq!(db.run(&format!("SELECT count(*) FROM ({ranks}) WHERE n = place")).await, ["40"]);
        race(&node, |db, _| async move {
            let n = number(&db, "SELECT n FROM hot WHERE k = 0").await?;
            db.attempt(&format!("UPDATE hot SET n = {} WHERE k = 0", n + 1)).await.map(drop)
        })
        .await;
        assert_eq!(db.run("SELECT n FROM hot").await, ["40"]);
    });
}

#[test]
fn a_transaction_conflicts_only_with_a_change_to_its_own_rows() {
    // What the transaction does, what another commits meanwhile, and whether that conflicts: when the transaction is
    // serializable, and under snapshot isolation.
    const CASES: [(&str, &str, [bool; 2]); 18] = [
        ("SELECT * FROM t WHERE k = 1 AND n = 77", "UPDATE t SET n = 0 WHERE k = 1", [false, false]),
        (
            "SAVEPOINT s; INSERT INTO t (k) VALUES (1) ON CONFLICT DO NOTHING; ROLLBACK TO s",
            "DELETE FROM t WHERE k = 1",
            [true, false],
        ),
        ("SELECT * FROM t WHERE k = 1", "UPDATE t SET n = 0 WHERE k = 2", [false, false]),
        ("SELECT * FROM t WHERE k = 1", "DELETE FROM t WHERE n = 10", [true, false]),
        ("SELECT * FROM t WHERE k = 9", "INSERT INTO t (k) VALUES (9)", [true, false]),
        ("SELECT * FROM t WHERE n BETWEEN 15 AND 25", "UPDATE t SET n = 26 WHERE k = 3", [false, false]),
        ("SELECT * FROM t WHERE n BETWEEN 15 AND 25", "UPDATE t SET n = 25 WHERE k = 3", [true, false]),
        ("SELECT * FROM t WHERE n BETWEEN 15 AND 25", "UPDATE t SET n = 0 WHERE k = 2", [true, false]),
        ("SELECT count(*) FROM t", "INSERT INTO t (k) VALUES (9)", [true, false]),
        ("SELECT * FROM t AS OF COMMIT 2", "DELETE FROM t", [false, false]),
        ("UPDATE t SET n = 0 WHERE n < 15", "DELETE FROM t WHERE n > 15", [false, false]),
        ("DELETE FROM t WHERE n < 15", "DELETE FROM t WHERE k = 1", [true, true]),
        ("UPDATE t SET n = 0 WHERE k = 1", "UPSERT INTO t (k) VALUES (1)", [true, true]),
        ("INSERT INTO t VALUES (8, 0, 'x')", "INSERT INTO t VALUES (9, 0, 'x')", [true, true]),
        ("INSERT INTO t VALUES (8, 0, 'x') ON CONFLICT (u) DO UPDATE SET n = 1", "UPDATE t SET n = 0", [false, false]),
        (
            "INSERT INTO t (k) SELECT * FROM range(10, 5000)",
            "INSERT INTO t (k) SELECT * FROM range(5000, 9999)",
            [false, false],
        ),
        (
            "INSERT INTO t (k) SELECT * FROM range(10, 5001)",
            "INSERT INTO t (k) SELECT * FROM range(5000, 9999)",
            [true, true],
        ),
        ("INSERT INTO t (k) VALUES (8)", "ALTER TABLE t ADD CHECK (k < 8)", [true, true]),
    ];
    run(async {
        for (own, other, conflicts) in CASES {
            for (level, upkeep) in [(0, ""), (0, "COMPACT"), (1, "FLUSH")] {
                let (node, a, b) = started(
                    "DEFINE TABLE t (k int PRIMARY KEY, n int, u string UNIQUE); DEFINE TABLE log (n int);
                     INSERT INTO t (k, n) VALUES (1, 10), (2, 20), (3, 30)",
                )
                .await;
                let begin = ["BEGIN", "BEGIN ISOLATION LEVEL READ COMMITTED"][level];
                a.run(&format!("{begin}; {own}; INSERT INTO log VALUES (1)")).await;
                b.run(&format!("{other}; {upkeep}")).await;
                let outcome = a.attempt("COMMIT").await.map(drop).map_err(|refusal| refusal.code);
                assert_eq!(
                    outcome,
                    if conflicts[level] { Err(Code::Conflict) } else { Ok(()) },
                    "{begin}; {own}; {other}"
                );
                assert_eq!(number(&b, "SELECT count(*) FROM log").await, Ok(i64::from(!conflicts[level])));
                node.cut_power().await;
            }
        }
    });
}

#[test]
fn a_duplicate_key_that_was_caught_counts_as_a_read() {
    run(async {
        let (_node, a, b) = started("DEFINE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1), (2)").await;
        for (db, other, own) in [(&a, 2, 1), (&b, 1, 2)] {
            db.run("BEGIN; SAVEPOINT s").await;
            assert_eq!(db.refusal(&format!("INSERT INTO t VALUES ({other})")).await, "23505");
            db.run(&format!("ROLLBACK TO s; DELETE FROM t WHERE k = {own}")).await;
        }
        b.run("COMMIT").await;
        assert_eq!(a.refusal("COMMIT").await, "40001");
    });
}

#[test]
fn an_abandoned_transaction_times_out_and_frees_its_files_and_its_branch() {
    run(async {
        let machine = Machine::new();
        machine.state.lock().index_every = Some(Duration::from_millis(5));
        let node = Running::start(&machine, tiny_limits()).await.unwrap();
        let db = node.connect();
        db.run("DEFINE TABLE t (n int); BEGIN; INSERT INTO t SELECT * FROM range(50)").await;
        assert!(machine.count(".parquet") > 0);
        db.run("SET LOCAL idle_in_transaction_session_timeout = '10ms'").await;
        eventually(|| machine.count(".parquet") == 0).await;
        for statement in ["SELECT 1", "INSERT INTO t VALUES (1)", "COMMIT"] {
            assert_eq!(db.refusal(statement).await, "25P03");
        }
        assert_eq!(db.run("SELECT count(*) FROM t").await, ["0"]);
    });
}

#[test]
fn a_period_that_begins_during_a_transaction_cannot_overlap_the_version_that_it_replaces() {
    run(async {
        let machine = Machine::new();
        let node = Running::start(&machine, usual_limits()).await.unwrap();
        let db = node.connect();
        db.run("DEFINE TABLE t (k int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 1)").await;
        // The simulated clock starts on the morning of 15 January 2027.
        for (day, later) in [
            (16, "INSERT INTO t (k, v, _valid_from) VALUES (1, 2, DAY)"),
            (17, "INSERT INTO t VALUES (1, 2); UPDATE t FOR PORTION OF VALID_TIME FROM DAY TO NULL SET v = 3"),
            (18, "INSERT INTO t (k, v, _valid_to) VALUES (3, 3, DAY)"),
        ] {
            db.run(&format!("BEGIN; DELETE FROM t; {}", later.replace("DAY", &format!("'2027-01-{day}'")))).await;
            machine.state.lock().clock += 86_400_000_000;
            assert_eq!(db.refusal("COMMIT").await, "40001");
        }
        db.run("BEGIN; INSERT INTO t (k, v, _valid_from) VALUES (2, 2, '2027-01-19')").await;
        machine.state.lock().clock += 86_400_000_000;
        assert_eq!(db.run("COMMIT; SELECT v FROM t ORDER BY k").await, ["1", "2"]);
    });
}

#[test]
fn racers_with_one_idempotency_key_write_once_and_the_key_lapses_after_a_week() {
    run(async {
        let machine = Machine::new();
        let node = Running::start(&machine, tiny_limits()).await.unwrap();
        const WRITE: &str = "SET idempotency_key = 'a'; INSERT INTO t VALUES (1)";
        node.connect().run("DEFINE TABLE t (n int)").await;
        let racers = (0..6).map(|_| node.connect()).map(|db| tokio::spawn(async move { db.run(WRITE).await }));
        let mut answers: Vec<_> = join_all(racers.collect::<Vec<_>>()).await.into_iter().map(Result::unwrap).collect();
        answers.dedup();
        assert_eq!(answers.len(), 1);
        for (days, count) in [(6, "1"), (2, "2")] {
            machine.state.lock().clock += days * 86_400_000_000;
            assert_eq!(node.connect().run(&format!("COMPACT; {WRITE}; SELECT count(*) FROM t")).await, [count]);
        }
    });
}
