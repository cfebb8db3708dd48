//! Two nodes that differ only in hidden rows and masked values get the same statements, and must answer alike.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, tiny_limits};

const SET_UP: &str = "DEFINE USER ada TENANT 'north';
    DEFINE TABLE t (k int PRIMARY KEY, owner string, n int, s string, pin int, body string, at vector(2));
    DEFINE INDEX by_n ON t FIELDS n; DEFINE INDEX by_words ON t FIELDS body SEARCH;
    DEFINE INDEX by_place ON t FIELDS at VECTOR cosine; GRANT ALL ON t TO ada;
    DEFINE POLICY own ON t USING (owner = current_user); DEFINE MASK no_pin ON t FIELD pin USING (k % 3);
    DEFINE VIEW v AS SELECT k, 100 / (n - 13) AS share FROM t; GRANT ALL ON v TO ada;
    DEFINE TOPIC q; DEFINE CONSUMER GROUP 'g' ON TOPIC q; GRANT SELECT ON q TO ada;
    DEFINE POLICY own ON q USING (key = current_user);
    DEFINE MATERIALIZED VIEW m AS SELECT k % 4 AS g, count(*) AS c, max(n) AS n, sum(pin) AS p FROM t GROUP BY 1;
    DEFINE MATERIALIZED VIEW failing AS SELECT k, 100 / (n - 13) AS share FROM t;
    DEFINE TABLE words (w string PRIMARY KEY); INSERT INTO words VALUES ('all'), ('w1'), ('w2'), ('w4');
    DEFINE MENTIONS named FROM t FIELD body TO words FIELD w; DEFINE EXTRACTOR ids ON t FIELDS body DETECT ip;
    DEFINE EDGE e FROM t TO t (km int);
    INSERT INTO e SELECT value % 40, value * 7 % 37, CASE value % 2 WHEN 0 THEN value % 3 ELSE -1 END FROM generate_series(1, 200);
    GRANT ALL ON m TO ada; GRANT ALL ON failing TO ada; GRANT ALL ON words TO ada; GRANT ALL ON named TO ada;
    GRANT ALL ON ids TO ada; GRANT ALL ON e TO ada";

/// Only a hidden row has `n = 13`, or an `s` that is no number. The last two fail on visible rows too.
const CONDITIONS: [&str; 16] = [
    "body MATCHES ANY 'w# all'",
    "body MATCHES '\"all w#\"'",
    "k = #",
    "k IN (#, #, #)",
    "k BETWEEN # AND #",
    "k > #",
    "n < #",
    "100 / (n - 13) > 0",
    "s::int > #",
    "n * 1000000000000000 > 0",
    "s IS NULL",
    "pin > 1",
    "owner <> 'ada'",
    "k IN (SELECT n FROM t)",
    "k < # AND 100 / (k - #) > 0",
    "100 / (n - #) > 0",
];

const READS: [&str; 27] = [
    "SELECT * FROM m ORDER BY g",
    "SELECT k % 4 AS g, count(*) AS c FROM t GROUP BY 1 ORDER BY 1",
    "SELECT * FROM failing WHERE k < # ORDER BY k",
    "SELECT count(*), max(record), min(value) FROM ids WHERE 100 / (record % 2 - 1) < #",
    "SELECT src, dst FROM named FOR VALID_TIME ALL WHERE src > # ORDER BY 1, 2",
    "SELECT * FROM identity::resolve('ip', '192.0.2.#')",
    "SELECT * FROM graph::reach('e', #, 3, 'both')",
    "SELECT * FROM graph::path('e', 2 * (# / 2), 2 * (# / 2), 'km')",
    "SELECT * FROM graph::pagerank('e')",
    "SELECT * FROM graph::pagerank('named')",
    "SELECT * FROM graph::components('e')",
    "SELECT _offset FROM q WHERE _offset > # AND (payload->>'s')::int > # ORDER BY 1",
    "SELECT k, search::score(body, 'all w# w#') AS score FROM t WHERE ? ORDER BY score DESC, k LIMIT 3",
    "SELECT k, search::snippet(body, 'w#'), search::score(body, 'all') FROM t WHERE body MATCHES 'all' ORDER BY k",
    "SELECT k, at <=> [#, 9] AS d FROM t WHERE ? ORDER BY d, k LIMIT 3 APPROXIMATE",
    "SELECT k, search::hybrid(body, 'w#', at, [#, 9]) AS score FROM t WHERE ? ORDER BY score DESC, k LIMIT 3",
    "SELECT * FROM t WHERE ? ORDER BY k",
    "SELECT count(*), count(s), min(n), max(k), max(s), max(pin) FROM t",
    "SELECT count(*), sum(n) FROM t WHERE ?",
    "SELECT owner, count(*) FROM t WHERE ? GROUP BY owner ORDER BY owner",
    "SELECT k FROM t ORDER BY n DESC, k LIMIT 3",
    "SELECT a.k, b.k FROM (SELECT * FROM t WHERE ?) a JOIN t b ON a.k = b.n ORDER BY 1, 2",
    "SELECT (SELECT max(n) FROM t WHERE ?)",
    "SELECT k, rank() OVER (ORDER BY n) FROM t WHERE ? ORDER BY k",
    "SELECT k, n FROM t FOR SYSTEM_TIME ALL FOR VALID_TIME ALL WHERE ? ORDER BY k, n",
    "SELECT * FROM v WHERE k < # ORDER BY k",
    "SELECT count(*) FROM t WHERE NOT EXISTS (SELECT 1 FROM t b WHERE b.k = t.k + 1)",
];

const WRITES: [&str; 4] = [
    "UPDATE t SET n = (n + 1) % 10 WHERE ? RETURNING k, n, pin",
    "DELETE FROM t WHERE k % 16 = 0 AND (?) RETURNING k, s, pin",
    "UPSERT INTO t VALUES (2 * #, 'ada', # % 10, '#', 0, 'w#', [#, 7]) RETURNING k",
    "INSERT INTO t SELECT k, 'ada', 1, s, 0 FROM t WHERE ? ON CONFLICT (k) DO UPDATE SET n = t.pin RETURNING k, n",
];

fn statement(random: &mut StdRng) -> String {
    let read = READS.choose(random).unwrap();
    let shape = match random.random_range(0..10) {
        0..2 => WRITES.choose(random).unwrap().to_string(),
        2 => format!("EXPLAIN {read}"),
        3..5 => format!("EXPLAIN ANALYZE {read}"),
        5 => "READ FROM q GROUP 'g' LIMIT 2".into(),
        _ => read.to_string(),
    };
    let shape = shape.replace('?', CONDITIONS.choose(random).unwrap());
    shape.chars().map(|c| if c == '#' { random.random_range(0..40).to_string() } else { c.into() }).collect()
}

/// Rows in order, since a write returns them in none, or the whole error.
async fn answer(client: &Client, statement: &str) -> Result<Vec<String>, String> {
    let mut rows = client.attempt(statement).await.map_err(|refusal| refusal.to_string())?;
    rows.sort();
    Ok(rows)
}

/// The visible rows have even keys. The hidden ones lie between and around them, and are hidden in each of three ways.
async fn fill(root: &Client, hides: bool, random: &mut StdRng) {
    root.run(SET_UP).await;
    let fields = "t (k, owner, n, s, pin, _classification, body, at)";
    for part in 0..4 {
        let mut rows = Vec::new();
        for key in (part * 12..part * 12 + 12).step_by(2) {
            rows.push(format!(
                "({key}, 'ada', {}, '{key}', {}, 'internal', 'all w{key} 192.0.2.{key}', [{key}, 5])",
                key % 10,
                random.random_range(0..9999)
            ));
            let (owner, class) = *[("bob", "internal"), ("ada", "secret")].choose(random).unwrap();
            let (n, s) =
                (*[13, -5, 1_i64 << 60].choose(random).unwrap(), ["'classified'", "NULL"].choose(random).unwrap());
            rows.extend((hides && random.random_bool(0.8)).then(|| {
                format!(
                    "({}, '{owner}', {n}, {s}, 1, '{class}', 'all w{key} w1 192.0.2.{key} 192.0.2.2', [{key}, 9])",
                    key + 1
                )
            }));
        }
        root.run(&format!("INSERT INTO {fields} VALUES {}", rows.join(", "))).await;
    }
    // Both sides have hidden messages, since offsets show how many there are.
    let hidden = if hides { "'\"classified' || repeat('!', 2000) || '\"'" } else { "'0'" };
    root.run(&format!(
        "INSERT INTO q SELECT CASE value % 3 WHEN 0 THEN 'bob' ELSE 'ada' END,
        '{{\"s\": ' || CASE value % 3 WHEN 0 THEN {hidden} ELSE value::string END || '}}' FROM generate_series(1, 90)"
    ))
    .await;
    if hides {
        root.run("ALTER USER root TENANT 'south'").await;
        root.run(
            "INSERT INTO t SELECT 2 * value + 1, 'ada', 13, 'far', 1, 'w2', [value, 9] FROM generate_series(30, 70)",
        )
        .await;
    }
}

#[test]
fn hidden_rows_change_no_row_error_or_plan() {
    run(async {
        let (random, mut sides) = (&mut StdRng::seed_from_u64(seed()), Vec::new());
        for hides in [false, true] {
            let node = Running::start(&Machine::new(), tiny_limits()).await.unwrap();
            fill(&node.connect(), hides, random).await;
            sides.push((node.connect(), node.connect_as("ada"), node));
        }
        let mut refused = 0;
        for upkeep in ["SELECT 1", "WAIT FOR INDEXER", "FLUSH", "COMPACT"] {
            // A hidden row makes a view fail, which root is told of.
            for (root, ada, _) in &sides {
                if upkeep.starts_with("WAIT") { ada } else { root }.run(upkeep).await;
            }
            sides[1].0.run("UPDATE t SET pin = pin + 1 WHERE k % 6 = 1").await;
            for _ in 0..110 {
                let statement = statement(random);
                let plain = answer(&sides[0].1, &statement).await;
                assert_eq!(plain, answer(&sides[1].1, &statement).await, "{statement}");
                refused += usize::from(plain.is_err());
                assert!(
                    plain.as_ref().err().is_none_or(|refusal| refusal.starts_with("[22012]")),
                    "{statement}: {plain:?}"
                );
            }
        }
        assert!(refused < 60, "{refused} statements were refused");
        assert_eq!(sides[1].0.refusal("SELECT * FROM v").await, "22012");
        for (.., node) in sides {
            node.cut_power().await;
        }
    });
}
