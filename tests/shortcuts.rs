//! A prepared statement that skips planning answers exactly as one that is planned.

use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array, Int32Array, Int64Array, ListArray, NullArray, RecordBatch, StringArray};
use arrow::datatypes::{Float64Type, SchemaRef};
use quire_model::ipc;
use quire_reader::syntax::{Parsed, parse};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, texts, tiny_limits};
use crate::search::{rows, vector, words};

const SET_UP: &str = "DEFINE USER ada; DEFINE USER bob CLEARANCE public;
    DEFINE TABLE t (k int PRIMARY KEY, u int, owner string, body string, v vector(3), n int, x float, s string);
    DEFINE INDEX by_words ON t FIELDS body SEARCH; DEFINE INDEX one_u ON t FIELDS u UNIQUE;
    DEFINE INDEX by_angle ON t FIELDS v VECTOR cosine; DEFINE INDEX by_place ON t FIELDS v VECTOR euclidean;
    DEFINE INDEX by_product ON t FIELDS v VECTOR dot; GRANT ALL ON t TO ada; GRANT SELECT ON t TO bob";

/// Each with its parameters: `k` a key, `w` some words, `v` a vector, `l` a limit.
const QUERIES: [(&str, &str); 11] = [
    ("SELECT * FROM t WHERE k = $1", "k"),
    ("SELECT a.s, n + 1 AS next, _commit FROM t AS a WHERE $1::bigint = a.k LIMIT 1", "k"),
    ("SELECT k, coalesce(s, 'none'), 10 / n FROM t WHERE u = $1", "k"),
    ("SELECT s FROM t WHERE k = 7", ""),
    ("SELECT k, search::score(body, $1) AS r FROM t WHERE body MATCHES ANY $1 ORDER BY r DESC, k LIMIT $2", "wl"),
    ("SELECT * FROM t WHERE body MATCHES $1 ORDER BY search::score(body, $1) DESC, k DESC LIMIT 3", "w"),
    ("SELECT search::score(body, $1) AS r FROM t ORDER BY r DESC LIMIT 3", "w"),
    ("SELECT k, s, 1 - (v <=> $1) FROM t ORDER BY v <=> $1, k LIMIT $2", "vl"),
    ("SELECT k FROM t ORDER BY v <-> $1::vector, s DESC, k LIMIT 6", "v"),
    ("SELECT v <#> $1 AS d FROM t ORDER BY d LIMIT 3 APPROXIMATE", "v"),
    ("SELECT k FROM t ORDER BY vector::dot(v, $1) DESC NULLS LAST, k LIMIT 4", "v"),
];

/// Each with what undoes it.
const CHANGES: [(&str, &str); 10] = [
    (
        "DEFINE POLICY own ON t USING (owner = current_user)",
        "DEFINE POLICY every ON t USING (true); DROP POLICY own ON t",
    ),
    ("DEFINE MASK m ON t FIELD s USING (left(s, 1))", "DROP MASK m ON t"),
    ("DEFINE MASK m ON t FIELD u USING (u + 1)", "DROP MASK m ON t"),
    ("DEFINE MASK m ON t FIELD body USING (s)", "DROP MASK m ON t"),
    ("DEFINE MASK m ON t FIELD v USING (NULL)", "DROP MASK m ON t"),
    ("REVOKE SELECT ON t FROM ada", "GRANT SELECT ON t TO ada"),
    ("ALTER TABLE t ADD COLUMN extra int DEFAULT 5", "ALTER TABLE t DROP COLUMN extra"),
    ("ALTER TABLE t RENAME s TO other", "ALTER TABLE t RENAME other TO s"),
    ("DROP INDEX one_u ON t", "DEFINE INDEX one_u ON t FIELDS u UNIQUE"),
    ("DROP INDEX by_words ON t", "DEFINE INDEX by_words ON t FIELDS body SEARCH"),
];

type Answer = Result<(SchemaRef, Vec<Vec<String>>), &'static str>;

fn text(value: impl ToString) -> ArrayRef {
    Arc::new(StringArray::from(vec![value.to_string()]))
}

fn parameter(kind: char, random: &mut StdRng) -> ArrayRef {
    let number = random.random_range(0..if kind == 'l' { 12 } else { 70 });
    match (kind, random.random_range(0..20)) {
        (_, 0) => Arc::new(NullArray::new(1)),
        ('k' | 'v', 1) => text("[1"),
        ('k', 2) => Arc::new(Float64Array::from(vec![f64::from(number) / 2.0])),
        ('k', 3..6) => text(number),
        ('k' | 'l', 6..9) => Arc::new(Int32Array::from(vec![number])),
        ('k' | 'l', _) => Arc::new(Int64Array::from(vec![i64::from(number)])),
        ('w', _) => text(words(random, 3)),
        (_, 2..10) => text(vector(random)),
        _ => {
            let parts = [0; 3].map(|_| Some(f64::from(random.random_range(-2..3))));
            Arc::new(ListArray::from_iter_primitive::<Float64Type, _, _>([Some(parts)]))
        }
    }
}

pub fn parameters(kinds: &str, random: &mut StdRng) -> RecordBatch {
    let columns = Vec::from_iter(kinds.chars().map(|kind| parameter(kind, random)));
    let fields = columns.iter().map(|column| arrow::datatypes::Field::new("", column.data_type().clone(), true));
    ipc::batch(arrow::datatypes::Schema::new(Vec::from_iter(fields)).into(), columns, 1).unwrap()
}

/// With whether the rows were all there at once, as a plan's never are.
pub async fn answer(client: &Client, statement: &Arc<Parsed>, given: &RecordBatch) -> (Answer, bool) {
    let outcome = client.execute(statement, given.clone()).await;
    let is_whole = outcome.as_ref().is_ok_and(|outcome| outcome.count.is_some());
    let answer = async {
        let rows = outcome?.rows;
        quire_model::Result::<_>::Ok((rows.schema.clone(), texts(rows).await?))
    };
    (answer.await.map_err(|refusal| refusal.code.sqlstate()), is_whole)
}

pub fn prepare(text: &str) -> Arc<Parsed> {
    parse(text).unwrap().into()
}

#[test]
fn prepared_queries_answer_as_planned_ones_under_any_rules_and_definitions() {
    run(async {
        let (mut random, mut limits) = (StdRng::seed_from_u64(seed()), tiny_limits());
        (limits.sizes.segment_rows, limits.sizes.graph_bytes) = (24, 30_000);
        let node = Running::start(&Machine::new(), limits).await.unwrap();
        let root = node.connect();
        root.run(&format!("{SET_UP}; INSERT INTO t VALUES {}; FLUSH; WAIT FOR INDEXER", rows(0..40, &mut random)))
            .await;
        let (prepared, mut skipped) = (QUERIES.map(|(text, _)| prepare(text)), [0; QUERIES.len()]);
        for (key, (change, undo)) in (40..).step_by(2).zip(CHANGES) {
            let first = root.run("SELECT max(_commit) FROM t").await.concat();
            let (added, class) = (rows(key..key + 2, &mut random), ["public", "internal"].choose(&mut random).unwrap());
            root.run(&format!("SET classification = '{class}'; INSERT INTO t VALUES {added}")).await;
            root.run(&format!("UPDATE t SET n = n + 1 WHERE k % 9 = {0} % 9; DELETE FROM t WHERE k = {0} - 40", key))
                .await;
            root.run(["FLUSH; WAIT FOR INDEXER", "FLUSH", "COMPACT", "SELECT 1"].choose(&mut random).unwrap()).await;
            for definition in [change, undo] {
                root.run(definition).await;
                let user = if definition == change { "ada" } else { ["root", "bob"].choose(&mut random).unwrap() };
                let client = &node.connect_as(user);
                let past = format!("SET system_time = 'COMMIT {first}'");
                let state = ["SELECT 1", "SELECT 1", "BEGIN; DELETE FROM t WHERE k % 3 = 0", &past];
                let state = *state.choose(&mut random).unwrap();
                for (place, (text, kinds)) in QUERIES.iter().enumerate() {
                    for _ in 0..2 {
                        let (given, mut answers) = (parameters(kinds, &mut random), Vec::new());
                        for statement in [&prepared[place], &prepare(text)] {
                            let _ = client.attempt_all(state).await;
                            answers.push(answer(client, statement, &given).await);
                            client.run("ROLLBACK; RESET ALL").await;
                        }
                        assert_eq!(answers[0].0, answers[1].0, "{user}: {definition}; {state}; {text}; {given:?}");
                        assert!(!answers[1].1, "the first run of {text} was not planned");
                        skipped[place] += usize::from(answers[0].1);
                    }
                }
            }
        }
        assert!(skipped.iter().all(|runs| *runs >= 5), "too few runs skipped planning: {skipped:?}");
    });
}

#[test]
fn prepared_inserts_store_and_return_what_planned_ones_do() {
    run(async {
        let mut random = StdRng::seed_from_u64(seed());
        let node = Running::start(&Machine::new(), tiny_limits()).await.unwrap();
        let root = node.connect();
        root.run("DEFINE USER ada").await;
        // Brackets around an expression leave it to the planner, as does a check that names the caller.
        let tables = [("direct", "", "", ""), ("planned", "(", ")", " AND current_user <> ''")];
        let mut inserts = Vec::new();
        for (table, open, close, personal) in tables {
            root.run(&format!(
                "DEFINE TABLE {table} (k int PRIMARY KEY, f float, s string, v vector(3), w string, by string,
                    n int DEFAULT 1, who string DEFAULT {open}current_user{close}, CONSTRAINT c CHECK (k <> 3{personal}));
                GRANT ALL ON {table} TO ada; DEFINE POLICY even ON {table} USING (k % 5 <> 1)"
            ))
            .await;
            let cells = ["$1::int", "$1", "$2::varchar(3)", "$3::vector", "$3::vector", "session_user"];
            let cells = cells.map(|cell| format!("{open}{cell}{close}")).join(", ");
            let returned =
                ["k", "v", "who", "n", "_classification"].map(|name| format!("{open}{name}{close} AS {name}"));
            inserts.push(prepare(&format!("INSERT INTO {table} VALUES ({cells}) RETURNING {}", returned.join(", "))));
        }
        let clients = [node.connect(), node.connect_as("ada")];
        for change in
            ["ALTER n SET DEFAULT 2", "DROP CONSTRAINT c", "ADD CHECK (n > 1 OR k < 70)", "ALTER n SET DEFAULT 1"]
        {
            for _ in 0..15 {
                let (client, given) = (clients.choose(&mut random).unwrap(), parameters("kwv", &mut random));
                let direct = answer(client, &inserts[0], &given).await;
                assert_eq!(direct, answer(client, &inserts[1], &given).await, "{}: {given:?}", client.user);
            }
            root.run(&format!("ALTER TABLE direct {change}; ALTER TABLE planned {change}")).await;
        }
        let stored = root.run("SELECT * FROM direct ORDER BY k").await;
        assert_eq!(stored, root.run("SELECT * FROM planned ORDER BY k").await);
        assert_eq!(root.run("SELECT DISTINCT n, who = by FROM direct ORDER BY n").await, ["1 true", "2 true"]);
    });
}

#[test]
fn a_kept_check_follows_its_table() {
    run(async {
        let node = Running::start(&Machine::new(), tiny_limits()).await.unwrap();
        let root = node.connect();
        root.run("DEFINE TABLE t (a int, b int CHECK (b > 0), c int); INSERT INTO t VALUES (-1, 1, -1)").await;
        root.run("ALTER TABLE t DROP COLUMN a; INSERT INTO t VALUES (1, -1)").await;
        assert_eq!(root.refusal("INSERT INTO t VALUES (-1, 1)").await, "23514");
    });
}
