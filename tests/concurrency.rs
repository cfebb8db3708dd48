//! Statements that run at once are atomic, lose no update, and do not fail from contention.

use std::collections::BTreeSet;

use futures::future::join_all;
use quire_model::Result;

use crate::machine::Machine;
use crate::node::{Running, run, tiny_limits, usual_limits};

/// Runs each client's statements in order, and all the clients at once.
async fn race(
    node: &Running,
    clients: usize,
    each: usize,
    statement: impl Fn(usize, usize) -> String,
) -> Vec<Result<Vec<String>>> {
    let tasks = (0..clients).map(|client| {
        let (db, statements) = (node.connect(), (0..each).map(|turn| statement(client, turn)).collect::<Vec<_>>());
        tokio::spawn(async move {
            let mut outcomes = Vec::new();
            for statement in statements {
                outcomes.push(db.attempt(&statement).await);
            }
            outcomes
        })
    });
    join_all(tasks.collect::<Vec<_>>()).await.into_iter().flat_map(Result::unwrap).collect()
}

#[test]
fn a_hot_row_loses_no_update_while_flushes_and_scans_go_on() {
    run(async {
        for limits in [usual_limits(), tiny_limits()] {
            let node = Running::start(&Machine::new(), limits).await.unwrap();
            node.connect().run("DEFINE TABLE t (k int PRIMARY KEY, n int); INSERT INTO t VALUES (0, 0), (1, 0)").await;
            let outcomes = race(&node, 8, 15, |client, _| match client {
                0 => "FLUSH".into(),
                1 | 2 => "UPDATE t SET n = n + 1 WHERE k < 1 RETURNING n".into(),
                3 | 4 => "INSERT INTO t VALUES (0, 1) ON CONFLICT (k) DO UPDATE SET n = t.n + 1 RETURNING n".into(),
                _ => "UPDATE t SET n = n + 1 WHERE k = 0 RETURNING n".into(),
            });
            let seen: BTreeSet<u64> =
                outcomes.await.into_iter().flat_map(Result::unwrap).map(|n| n.parse().unwrap()).collect();
            assert_eq!(seen, (1..=7 * 15).collect());
            assert_eq!(node.connect().run("SELECT n FROM t ORDER BY k").await, ["105", "0"]);
        }
    });
}

#[test]
fn one_of_the_racers_gets_each_key_and_each_unique_value() {
    run(async {
        for by_key in [true, false] {
            let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
            node.connect().run("DEFINE TABLE t (k int PRIMARY KEY, u int UNIQUE)").await;
            let insert = |client, turn| {
                let (own, shared) = (client * 100 + turn, turn);
                if by_key {
                    format!("INSERT INTO t VALUES ({shared}, {own})")
                } else {
                    format!("INSERT INTO t VALUES ({own}, {shared})")
                }
            };
            let refusals: Vec<_> = race(&node, 6, 20, insert)
                .await
                .into_iter()
                .filter_map(|outcome| Some(outcome.err()?.code.sqlstate()))
                .collect();
            assert_eq!(refusals, ["23505"; 100]);
            assert_eq!(
                node.connect().run("SELECT count(*), count(DISTINCT k), count(DISTINCT u) FROM t").await,
                ["20 20 20"]
            );
        }
    });
}

#[test]
fn a_write_that_reads_a_table_is_serializable_and_serials_never_repeat() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        node.connect().run("DEFINE TABLE t (id serial, n int)").await;
        let outcomes = race(&node, 6, 8, |_, _| "INSERT INTO t (n) SELECT count(*) FROM t".into()).await;
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
        assert_eq!(
            node.connect().run("SELECT count(DISTINCT id), count(DISTINCT n), max(n) FROM t").await,
            ["48 48 47"]
        );
    });
}

#[test]
fn a_reader_never_sees_half_of_a_transfer() {
    run(async {
        let node = Running::start(&Machine::new(), tiny_limits()).await.unwrap();
        node.connect()
            .run("DEFINE TABLE t (k int PRIMARY KEY, n int); INSERT INTO t SELECT value, 100 FROM range(4)")
            .await;
        let outcomes = race(&node, 6, 15, |client, turn| match (client, turn % 4, (turn + client) % 4) {
            (1..=3, from, to) => format!(
                "UPDATE t SET n = n + CASE k WHEN {from} THEN -1 ELSE 1 END WHERE k IN ({from}, {to}) RETURNING 400"
            ),
            (0, ..) => "FLUSH".into(),
            _ => "SELECT sum(n) FROM t".into(),
        });
        assert_eq!(
            outcomes.await.into_iter().flat_map(Result::unwrap).collect::<BTreeSet<_>>(),
            ["400".to_owned()].into()
        );
    });
}

#[test]
fn no_row_slips_past_a_constraint_that_is_being_added() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        for round in 0..12 {
            node.connect().run(&format!("DEFINE TABLE t{round} (n int)")).await;
            let outcomes = race(&node, 2, 1, |client, _| match (client + round) % 2 {
                0 => format!("INSERT INTO t{round} SELECT -1"),
                _ => format!("ALTER TABLE t{round} ADD CHECK (n > 0)"),
            });
            let refusals: Vec<_> =
                outcomes.await.into_iter().filter_map(|outcome| Some(outcome.err()?.code.sqlstate())).collect();
            assert_eq!(refusals, ["23514"]);
        }
    });
}

#[test]
fn statements_that_race_to_create_a_table_all_succeed() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        let outcomes =
            race(&node, 6, 1, |_, _| "CREATE TABLE IF NOT EXISTS t AS SELECT * FROM range(500)".into()).await;
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
        assert_eq!(node.connect().run("SELECT count(*) FROM t").await, ["500"]);
    });
}
