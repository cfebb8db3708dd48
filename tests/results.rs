//! The result cache is never stale, and never gives one caller another's rows.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, texts, usual_limits};

const SET_UP: &str = "DEFINE USER ada; DEFINE USER bob; DEFINE ROLE staff;
    DEFINE TABLE t (k int PRIMARY KEY, owner string, body string); DEFINE TABLE friends (name string);
    DEFINE POLICY p ON t USING (owner = current_user OR owner IN (SELECT name FROM friends));
    DEFINE MASK m ON t FIELD body USING ('hidden') EXCEPT staff; DEFINE EXTRACTOR x ON t FIELDS body DETECT email;
    DEFINE VIEW v AS SELECT k FROM t WHERE k % 2 = 0; DEFINE MATERIALIZED VIEW n AS SELECT count(*) AS n FROM t;
    GRANT SELECT, HISTORY ON t TO public; GRANT SELECT ON v TO public; GRANT SELECT ON x TO public;
    GRANT SELECT ON n TO public; DEFINE BRANCH side; GRANT BRANCH side TO public";

const QUERIES: [&str; 7] = [
    "SELECT * FROM t ORDER BY k",
    "SELECT count(*) FROM t",
    "SELECT current_user, count(*) FROM v",
    "SELECT * FROM n",
    "SELECT record, value FROM x ORDER BY 1, 2",
    "SELECT count(*) FROM t FOR SYSTEM_TIME ALL",
    "SELECT k FROM t WHERE k = (SELECT max(k) FROM t)",
];

async fn hits(root: &Client) -> u64 {
    root.run("SELECT hits FROM system.cache WHERE tier = 'result'").await[0].parse().unwrap()
}

#[test]
fn cached_reads_equal_fresh_ones_among_writes_revokes_and_expiring_rows() {
    run(async {
        let (random, machine) = (&mut StdRng::seed_from_u64(seed()), Machine::new());
        let node = Running::start(&machine, usual_limits()).await.unwrap();
        let root = node.connect();
        root.run(SET_UP).await;
        let callers = ["root", "ada", "bob"].map(|user| [(); 2].map(|()| node.connect_as(user)));
        for [_, fresh] in &callers {
            fresh.run("SET result_cache = off").await;
        }
        for _ in 0..45 {
            let (key, name) = (random.random_range(0..8), ["ada", "bob"].choose(random).unwrap());
            let period = format!("now() + interval '{} hours', now() + interval '{} hours'", key % 2, 2 + key % 3);
            let change = match random.random_range(0..12) {
                0..3 => format!("UPSERT INTO t VALUES ({key}, '{name}', 'to {name}{key}@example.com')"),
                3 => format!("UPSERT INTO t (k, owner, _valid_from, _valid_to) VALUES ({key}, '{name}', {period})"),
                4 => format!("DELETE FROM t WHERE k = {key}"),
                5 => format!("INSERT INTO friends (name, _valid_from, _valid_to) VALUES ('{name}', {period})"),
                6 => [format!("GRANT ROLE staff TO {name}"), format!("REVOKE ROLE staff FROM {name}")][key % 2].clone(),
                7 => ["WAIT FOR INDEXER", "FLUSH", "COMPACT"][key % 3].into(),
                8 => ["REVOKE SELECT ON v FROM public", "GRANT SELECT ON v TO public"][key % 2].into(),
                _ => {
                    machine.state.lock().clock += 3_600_000_000;
                    "SELECT 1".into()
                }
            };
            let branch =
                |random: &mut StdRng| format!("USE BRANCH {}", ["main", "main", "side"].choose(random).unwrap());
            root.run(&format!(
                "{}; {change}; USE BRANCH main",
                if change.contains(" INTO t") { branch(random) } else { "SELECT 1".into() }
            ))
            .await;
            let place = branch(random);
            for [cached, fresh] in &callers {
                for query in QUERIES.iter().filter(|_| random.random_bool(0.6)).collect::<Vec<_>>() {
                    let script = format!("{place}; {query}");
                    assert_eq!(
                        cached.attempt_all(&script).await,
                        fresh.attempt_all(&script).await,
                        "{}: {change}; {script}",
                        cached.user
                    );
                }
            }
        }
        assert!(hits(&root).await > 50);
        node.cut_power().await;
    });
}

#[test]
fn a_hit_is_audited_and_nothing_volatile_or_in_a_transaction_is_kept() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        let root = node.connect();
        root.run("DEFINE TABLE t (k int PRIMARY KEY); INSERT INTO t VALUES (1), (2); DEFINE VIEW v AS SELECT random() FROM t").await;
        for query in [
            "SELECT now() FROM t",
            "SELECT k FROM t WHERE k < (SELECT max(random()) + 5 FROM t)",
            "SELECT * FROM v",
            "SELECT last_commit_id() FROM t",
            "SELECT count(*) FROM t, system.commits",
            "BEGIN; SELECT k FROM t; ROLLBACK",
        ] {
            root.run(&format!("{query};{query}")).await;
            assert_eq!(hits(&root).await, 0, "{query}");
        }
        assert_eq!(root.run("SELECT k + 1 FROM t;SELECT k + 1 FROM t").await, ["2", "3"]);
        assert_eq!(hits(&root).await, 1);
        let audited = "SELECT DISTINCT count(*), tables[1], row_count FROM system.audit
            WHERE statement = 'SELECT k + 1 FROM t' GROUP BY tables[1], row_count, commit_id";
        assert_eq!(root.run(audited).await, ["2 t 2"]);
        node.cut_power().await;
    });
}

#[test]
fn rows_that_are_read_after_their_policy_changed_serve_nobody_else() {
    run(async {
        let node = Running::start(&Machine::new(), usual_limits()).await.unwrap();
        let root = node.connect();
        root.run(SET_UP).await;
        let ada = node.connect_as("ada");
        root.run("INSERT INTO friends VALUES ('bob'); USE BRANCH side; INSERT INTO t VALUES (1, 'bob', 'x'); USE BRANCH main").await;
        ada.run("USE BRANCH side").await;
        let unread = ada.start("SELECT k FROM t").await.unwrap();
        root.run("DELETE FROM friends").await;
        assert_eq!(texts(unread).await.unwrap(), [["1"]]);
        assert!(ada.run("SELECT k FROM t").await.is_empty());
        node.cut_power().await;
    });
}
