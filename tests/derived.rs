//! Derived data equals a fresh run over its sources, whatever was written and whenever the node failed.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::machine::{Fault, Machine};
use crate::node::{Client, Running, run, seed, tiny_limits, usual_limits};

/// Each with whether it is kept up by row, and so holds every valid time.
const VIEWS: [(&str, bool); 7] = [
    ("SELECT k, n + 1 AS m, upper(g) AS u FROM t WHERE n % 3 <> 0", true),
    ("SELECT g, count(*) AS c, count(n) AS cn, sum(n) AS s, min(n) AS lo, max(body) AS hi FROM t GROUP BY g", false),
    ("SELECT g, k % 2 AS odd, avg(d) AS ad, avg(n) AS an, sum(n / 4.0) AS sf FROM t WHERE k > 1 GROUP BY 1, 2", false),
    ("SELECT count(*) FILTER (WHERE n > 4) AS c, max(n) - min(n) AS spread FROM t", false),
    ("SELECT g, count(DISTINCT n) AS c FROM t GROUP BY g HAVING count(*) > 1", false),
    ("SELECT a.k, b.name FROM t a JOIN people b ON a.n = b.id", false),
    ("SELECT k, n FROM t ORDER BY n DESC, k LIMIT 3", false),
];

const FOUND: [&str; 2] =
    ["EXTRACTOR ? ON t FIELDS body DETECT email, ip", "MENTIONS ? FROM t FIELD body TO people FIELD name"];

/// `#` is a digit, `@` a time near the present, and `?` a row.
const WRITES: [&str; 14] = [
    "UPSERT INTO t VALUES (?), (?)",
    "UPSERT INTO t VALUES (?), (?), (?), (?), (?), (?)",
    "UPSERT INTO t (k, g, n, d, body, _valid_from) VALUES (?, @)",
    "UPSERT INTO t (k, g, n, d, body, _valid_from, _valid_to) VALUES (?, '2001-01-01', @)",
    "UPDATE t SET n = #, g = 'g' || # % 3 WHERE k % 3 = # % 3",
    "UPDATE t FOR PORTION OF VALID_TIME FROM @ TO NULL SET body = 'to a#@example.com' WHERE k = #",
    "DELETE FROM t WHERE k = # OR n = #",
    "DELETE FROM t FOR PORTION OF VALID_TIME FROM '2002-01-01' TO @ WHERE k < #",
    "BEGIN; UPSERT INTO t VALUES (?); UPDATE t SET n = n + 1; DELETE FROM t WHERE k = #; COMMIT",
    "UPSERT INTO people VALUES (#, 'Name#')",
    "DELETE FROM people WHERE id = #",
    "FLUSH",
    "COMPACT",
    "WAIT FOR INDEXER",
];

const SECOND: i64 = 1_000_000;

fn write(random: &mut StdRng, machine: &Machine) -> String {
    let mut text = WRITES.choose(random).unwrap().replace(" @", " ~");
    while text.contains('?') {
        let (g, n) =
            (["'g0'", "'g1'", "'g2'", "NULL"].choose(random).unwrap(), ["#", "#", "NULL"].choose(random).unwrap());
        text = text.replacen('?', &format!("#, {g}, {n}, #.#, 'Name# at a#@example.com, name# at 192.0.2.#'"), 1);
    }
    let now = machine.state.lock().clock;
    let filled = |mark| match mark {
        '#' => random.random_range(0..10).to_string(),
        '~' => format!("'{}'", quire_model::Timestamp(now + random.random_range(-5..9) * SECOND + SECOND / 2)),
        other => other.into(),
    };
    text.chars().map(filled).collect()
}

async fn sorted(client: &Client, query: &str) -> Vec<String> {
    let mut rows = client.run(query).await;
    rows.sort();
    rows
}

async fn check(db: &Client, machine: &Machine) {
    for (place, kind) in FOUND.iter().enumerate() {
        db.run(&format!("DEFINE OR REPLACE {}", kind.replace('?', &format!("fresh{place}")))).await;
    }
    db.run("WAIT FOR INDEXER").await;
    let now = machine.state.lock().clock;
    let times = Vec::from_iter([-30, -4, -1, 2, 5, 30].map(|seconds| quire_model::Timestamp(now + seconds * SECOND)));
    for (place, (query, is_by_row)) in VIEWS.iter().enumerate() {
        // No query in a transaction is rewritten.
        db.run("BEGIN").await;
        let expected = sorted(db, query).await;
        db.run("COMMIT").await;
        assert_eq!(sorted(db, &format!("SELECT * FROM v{place}")).await, expected, "{query}");
        assert_eq!(sorted(db, query).await, expected, "{query}");
        assert!(db.run(&format!("EXPLAIN {query}")).await.concat().contains(&format!("table=v{place}")), "{query}");
        for time in times.iter().filter(|_| *is_by_row) {
            let (view, table) = (
                format!("SELECT * FROM v{place} FOR VALID_TIME AS OF '{time}'"),
                format!("t FOR VALID_TIME AS OF '{time}' "),
            );
            assert_eq!(
                sorted(db, &view).await,
                sorted(db, &query.replace(" t ", &format!(" {table}"))).await,
                "{view}"
            );
        }
    }
    for (place, time) in Vec::from_iter((0..FOUND.len()).flat_map(|place| times.iter().map(move |time| (place, *time))))
    {
        let query = |name: &str| format!("SELECT * FROM {name}{place} FOR VALID_TIME AS OF '{time}'");
        assert_eq!(sorted(db, &query("found")).await, sorted(db, &query("fresh")).await, "{}", query("found"));
    }
}

#[test]
fn after_random_writes_and_crashes_each_derivation_equals_a_fresh_run() {
    run(async {
        let random = &mut StdRng::seed_from_u64(seed());
        for limits in [usual_limits(), tiny_limits()] {
            let machine = Machine::new();
            let mut node = Running::start(&machine, limits).await.unwrap();
            let mut db = node.connect();
            db.run("DEFINE TABLE t (k int PRIMARY KEY, g string, n int, d decimal(5,2), body string)").await;
            db.run("DEFINE TABLE people (id int PRIMARY KEY, name string)").await;
            for (place, (query, _)) in VIEWS.iter().enumerate() {
                db.run(&format!("DEFINE MATERIALIZED VIEW v{place} AS {query}")).await;
            }
            for (place, kind) in FOUND.iter().enumerate() {
                db.run(&format!("DEFINE {}", kind.replace('?', &format!("found{place}")))).await;
            }
            for round in 0..12 {
                for _ in 0..6 {
                    db.run(&write(random, &machine)).await;
                    machine.state.lock().clock += random.random_range(0..3) * SECOND;
                }
                if round % 3 == 1 {
                    let calls = machine.state.lock().calls;
                    machine.state.lock().fault = Some((calls + random.random_range(1..12), Fault::PowerCut));
                    let _ = db.attempt("WAIT FOR INDEXER").await;
                    machine.state.lock().fault = None;
                    node = node.crash().await;
                    db = node.connect();
                }
                check(&db, &machine).await;
            }
            assert!(db.run("SELECT 1 FROM found1 FOR VALID_TIME ALL").await.len() > 3);
            let commit = db.run("SELECT commit_id FROM system.commits ORDER BY 1 LIMIT 1 OFFSET 40").await.remove(0);
            db.run(&format!("DEFINE BRANCH past AS OF COMMIT {commit}; USE BRANCH past")).await;
            check(&db, &machine).await;
            node.cut_power().await;
        }
    });
}

#[test]
fn a_query_uses_a_view_however_it_is_written_and_only_while_that_is_current() {
    run(async {
        let machine = Machine::new();
        let node = Running::start(&machine, usual_limits()).await.unwrap();
        let db = node.connect();
        let soon = quire_model::Timestamp(machine.state.lock().clock + 60 * SECOND);
        db.run(&format!(
            "DEFINE TABLE t (k int PRIMARY KEY, g int, n int); INSERT INTO t VALUES (1, 1, 5), (2, 1, 7), (3, 2, 0);
            INSERT INTO t (k, g, n, _valid_from) VALUES (4, 2, 9, '{soon}');
            DEFINE MATERIALIZED VIEW v AS SELECT g, sum(n) AS s, count(*) AS c FROM t WHERE n > 0 AND k > 0 GROUP BY g;
            WAIT FOR INDEXER"
        ))
        .await;
        let uses_view = async |query: &str| db.run(&format!("EXPLAIN {query}")).await.concat().contains("table=v");
        let same = "SELECT count(*) + 1, x.g FROM t x WHERE x.k > 0 AND n > 0 GROUP BY 2 HAVING sum(n) > 8 ORDER BY 2";
        assert!(uses_view(same).await);
        assert_eq!(db.run(same).await, ["3 1"]);
        for other in [
            "SELECT g, sum(n) FROM t WHERE n > 0 GROUP BY g",
            "SELECT g, max(n) FROM t WHERE n > 0 AND k > 0 GROUP BY g",
            "SELECT sum(n) FROM t WHERE n > 0 AND k > 0",
            "SELECT g, sum(n) FROM t FOR VALID_TIME ALL WHERE n > 0 AND k > 0 GROUP BY g",
            "SELECT g, sum(n) AS s, count(*) AS c FROM t WHERE n > 0 AND k > 0 GROUP BY g AS OF '2001-01-01'",
        ] {
            assert!(!uses_view(other).await, "{other}");
        }
        machine.state.lock().clock += 61 * SECOND;
        assert_eq!(db.run(same).await, ["3 1", "2 2"]);
        db.run("WAIT FOR INDEXER").await;
        assert!(uses_view(same).await);
        db.run("DELETE FROM t WHERE k = 1").await;
        assert_eq!(db.run(same).await, ["2 2"]);
        node.cut_power().await;
    });
}
