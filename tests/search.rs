//! An index changes no answer: not while it is half built, damaged or being built when the power goes.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::machine::{Fault, Machine};
use crate::node::{Client, Running, run, seed, tiny_limits};

const INDEXES: &str =
    "DEFINE INDEX by_words ON indexed FIELDS body SEARCH; DEFINE INDEX by_n ON indexed FIELDS n, x, s;
    DEFINE INDEX one_u ON indexed FIELDS u UNIQUE; DEFINE INDEX by_angle ON indexed FIELDS v VECTOR cosine;
    DEFINE INDEX by_place ON indexed FIELDS v VECTOR euclidean; DEFINE INDEX by_product ON indexed FIELDS v VECTOR dot";

/// `@` is the table, `~` some words, `^` a vector, `#` a digit, and `?` a filter.
const QUERIES: [&str; 12] = [
    "SELECT k FROM @ WHERE ? ORDER BY k",
    "SELECT count(*) FROM @ WHERE ? AND ?",
    "SELECT k, search::score(body, ~) AS score FROM @ WHERE body MATCHES ANY ~ ORDER BY score DESC, k LIMIT 4",
    "SELECT k FROM @ WHERE body MATCHES ~ ORDER BY search::score(body, ~) DESC, k DESC LIMIT 3",
    "SELECT k FROM @ WHERE ? ORDER BY search::score(body, ~) DESC, k LIMIT 5 OFFSET 1",
    "SELECT search::score(body, ~) AS score FROM @ ORDER BY score DESC LIMIT 3",
    "SELECT k, v <=> ^ AS d FROM @ ORDER BY d, k LIMIT 4",
    "SELECT k FROM @ WHERE ? ORDER BY v <-> ^, k DESC LIMIT 6",
    "SELECT vector::negative_dot(v, ^) AS d FROM @ WHERE ? ORDER BY d LIMIT 3 APPROXIMATE",
    "SELECT k FROM @ ORDER BY vector::dot(v, ^) DESC, k LIMIT 9",
    "SELECT k, search::hybrid(body, ~, v, ^) AS score FROM @ ORDER BY score DESC, k LIMIT 5",
    "SELECT k, search::hybrid(body, ~, v, ^) AS score FROM @ WHERE ? ORDER BY score DESC, k LIMIT 5",
];

const FILTERS: [&str; 13] = [
    "n = #",
    "n IN (#, #, NULL)",
    "n BETWEEN 2 AND #",
    "n IS NULL",
    "(n > # OR s < 'w3')",
    "n <> #",
    "x >= #",
    "x < #",
    "s >= 'w#'",
    "u IN (1#, 2#)",
    "body MATCHES ~",
    "body MATCHES ANY '\"w1 w2\" w1#'",
    "body NOT MATCHES 'w1'",
];

pub fn words(random: &mut StdRng, most: usize) -> String {
    Vec::from_iter((0..random.random_range(1..=most)).map(|_| format!("w{}", 20f64.powf(random.random()) as u32)))
        .join(" ")
}

pub fn vector(random: &mut StdRng) -> String {
    format!("{:?}", [0; 3].map(|_| random.random_range(-2..3)))
}

fn query(random: &mut StdRng) -> String {
    let (text, near) = (format!("'{}'", words(random, 3)), vector(random));
    let shape = String::from_iter(
        QUERIES
            .choose(random)
            .unwrap()
            .chars()
            .map(|c| if c == '?' { FILTERS.choose(random).unwrap().to_string() } else { c.into() }),
    );
    let shape = shape.replace('~', &text).replace('^', &near);
    let digits = shape.chars().map(|c| if c == '#' { random.random_range(0..10).to_string() } else { c.into() });
    digits.collect::<String>()
}

pub fn rows(keys: impl Iterator<Item = u32>, random: &mut StdRng) -> String {
    let row = |key| {
        let long = if random.random_bool(0.2) { "-".repeat(70) } else { String::new() };
        let x = ["0", "-0.0", "2.5", "7", "'NaN'", "'-Infinity'"].choose(random).unwrap().to_string();
        let values = [
            format!("'{}'", words(random, 6)),
            vector(random),
            random.random_range(0..10).to_string(),
            x,
            format!("'{}{long}'", words(random, 1)),
        ];
        let values = values.map(|value| if random.random_bool(0.1) { "NULL".into() } else { value });
        format!("({key}, {key}, '{}', {})", ["ada", "bob"].choose(random).unwrap(), values.join(", "))
    };
    keys.map(row).collect::<Vec<_>>().join(", ")
}

/// Runs the statement on both tables in one commit.
async fn on_both(root: &Client, statement: &str) {
    root.run(&format!("BEGIN; {}; {}; COMMIT", statement.replace('@', "plain"), statement.replace('@', "indexed")))
        .await;
}

async fn started(machine: &Machine, random: &mut StdRng) -> Running {
    let mut limits = tiny_limits();
    (limits.sizes.segment_rows, limits.sizes.graph_bytes) = (24, 30_000);
    let node = Running::start(machine, limits).await.unwrap();
    node.connect().run("DEFINE USER ada").await;
    let table =
        "DEFINE TABLE @ (k int PRIMARY KEY, u int, owner string, body string, v vector(3), n int, x float, s string);
        GRANT ALL ON @ TO ada; DEFINE POLICY own ON @ USING (owner = current_user)";
    on_both(&node.connect(), table).await;
    on_both(&node.connect(), &format!("INSERT INTO @ VALUES {}", rows(0..40, random))).await;
    node
}

async fn compare(client: &Client, time: &str, random: &mut StdRng) {
    let query = query(random);
    let [plain, indexed] = ["plain", "indexed"].map(|table| query.replace('@', &format!("{table} {time}")));
    // With no LIMIT, nothing is narrowed.
    let (unlimited, limit) = plain.split_once(" LIMIT ").unwrap_or((&plain, "1000"));
    let (count, skipped) = (limit.split(' ').next().unwrap().parse().unwrap(), usize::from(limit.contains("OFFSET")));
    let expected = Vec::from_iter(client.run(unlimited).await.into_iter().skip(skipped).take(count));
    assert_eq!(client.run(&plain).await, expected, "{}: {plain}", client.user);
    assert_eq!(client.run(&indexed).await, expected, "{}: {indexed}", client.user);
}

async fn check_scores(client: &Client, time: &str, random: &mut StdRng) {
    let asked = words(random, 3);
    let rows = client
        .table(&format!("SELECT body, search::score(body, '{asked}') FROM indexed {time} WHERE body IS NOT NULL"))
        .await
        .unwrap()
        .1;
    let texts = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row[0].split(' '))));
    let (total, length) = (texts.len() as f64, texts.iter().map(Vec::len).sum::<usize>() as f64);
    let having: BTreeMap<_, _> =
        asked.split(' ').map(|term| (term, texts.iter().filter(|text| text.contains(&term)).count() as f64)).collect();
    for (text, row) in texts.iter().zip(&rows) {
        let share = |(term, n): (&&str, &f64)| {
            let tf = text.iter().filter(|word| *word == term).count() as f64;
            (1.0 + (total - n + 0.5) / (n + 0.5)).ln() * tf * 2.2
                / (tf + 1.2 * (0.25 + 0.75 * text.len() as f64 * total / length))
        };
        assert!(
            (row[1].parse::<f64>().unwrap() - having.iter().map(share).sum::<f64>()).abs() < 1e-9,
            "{asked} in {row:?}"
        );
    }
}

async fn lacking(root: &Client) -> Vec<String> {
    root.run("SELECT DISTINCT unnest(lacks) AS name FROM system.segments ORDER BY name").await
}

#[test]
fn every_exact_query_has_one_answer_with_no_index_half_of_one_or_all() {
    run(async {
        let random = &mut StdRng::seed_from_u64(seed());
        let node = started(&Machine::new(), random).await;
        let (root, ada, mut times) = (node.connect(), node.connect_as("ada"), vec![String::new()]);
        root.run(&format!("FLUSH; {INDEXES}")).await;
        for (round, upkeep) in
            (0..).zip(["SELECT 1", "WAIT FOR INDEXER", "FLUSH", "COMPACT", "SELECT 1", "FLUSH; WAIT FOR INDEXER"])
        {
            on_both(&root, &format!("UPSERT INTO @ VALUES {}", rows(30 + 8 * round..42 + 8 * round, random))).await;
            on_both(&root, &format!("DELETE FROM @ WHERE k % 13 = {round}")).await;
            times.push(format!("FOR SYSTEM_TIME AS OF COMMIT {}", root.run("SELECT last_commit_id()").await[0]));
            root.run(upkeep).await;
            on_both(&root, &format!("UPSERT INTO @ VALUES {}", rows(round..round + 1, random))).await;
            for client in [&root, &ada] {
                for _ in 0..24 {
                    let time = if random.random_bool(0.5) { &times[0] } else { times.choose(random).unwrap() };
                    compare(client, time, random).await;
                }
                check_scores(client, times.choose(random).unwrap(), random).await;
            }
        }
        node.cut_power().await;
    });
}

#[test]
fn a_plan_names_its_indexes_and_methods() {
    run(async {
        let node = started(&Machine::new(), &mut StdRng::seed_from_u64(1)).await;
        let root = node.connect();
        root.run(&format!("{INDEXES}; FLUSH; WAIT FOR INDEXER")).await;
        for (query, path) in [
            ("WHERE n BETWEEN 1 AND 3", "value index by_n"),
            ("WHERE u = 5", "unique index one_u"),
            ("WHERE body MATCHES 'w1'", "text index by_words (postings)"),
            ("ORDER BY search::score(body, 'w1') DESC LIMIT 2", "text index by_words (BM25), with block-max top 2"),
            ("ORDER BY v <-> [1, 2, 3] LIMIT 2 APPROXIMATE", "vector index by_place (exact scan)"),
            (
                "ORDER BY search::hybrid(body, 'w1', v, [1, 2, 3]) DESC LIMIT 2",
                "text index by_words (BM25), vector index by_angle (exact scan)",
            ),
        ] {
            let plan = root.run(&format!("EXPLAIN SELECT k FROM indexed {query}")).await.concat();
            assert!(plan.contains(&format!("via {path}, fields=")), "{plan}");
        }
        let refusal = root.attempt("DEFINE INDEX one_owner ON indexed FIELDS owner UNIQUE").await.unwrap_err();
        assert!(refusal.to_string().starts_with("[23505]") && refusal.message.contains("(owner) = (ada)"), "{refusal}");
        node.cut_power().await;
    });
}

#[test]
fn a_damaged_or_missing_index_is_done_without_and_built_again() {
    run(async {
        let (machine, random) = (Machine::new(), &mut StdRng::seed_from_u64(seed()));
        let node = started(&machine, random).await;
        node.connect().run(&format!("{INDEXES}; FLUSH; WAIT FOR INDEXER")).await;
        let is_side = |path: &str| [".text", ".vectors", ".values"].iter().any(|ending| path.ends_with(ending));
        machine.state.lock().objects.retain(|path, contents| {
            let mut changed = contents.to_vec();
            changed[random.random_range(0..contents.len())] ^= u8::from(is_side(path));
            *contents = changed.into();
            !is_side(path) || random.random_bool(0.7)
        });
        let node = node.crash().await;
        let root = node.connect();
        for is_rebuilt in [false, true] {
            for _ in 0..40 {
                compare(&root, "", random).await;
            }
            assert!(is_rebuilt || lacking(&root).await.len() >= 4);
            root.run("WAIT FOR INDEXER").await;
            assert!(lacking(&root).await.is_empty());
        }
        root.run("DROP INDEX by_words ON indexed; WAIT FOR INDEXER").await;
        assert_eq!(machine.count(".text"), 0);
        node.cut_power().await;
    });
}

#[test]
fn the_indexer_resumes_wherever_it_is_killed() {
    run(async {
        let (machine, random) = (Machine::new(), &mut StdRng::seed_from_u64(seed()));
        let (mut node, mut kills) = (started(&machine, random).await, 0);
        node.connect().run(&format!("FLUSH; {INDEXES}")).await;
        for round in 0..12 {
            on_both(&node.connect(), &format!("UPSERT INTO @ VALUES {}", rows(5 * round..5 * round + 9, random))).await;
            let calls = machine.state.lock().calls;
            machine.state.lock().fault = Some((calls + random.random_range(1..80), Fault::PowerCut));
            kills += usize::from(node.connect().attempt_all("FLUSH; WAIT FOR INDEXER").await.is_err());
            machine.state.lock().fault = None;
            node = node.crash().await;
            for _ in 0..4 {
                compare(&node.connect(), "", random).await;
            }
        }
        let root = node.connect();
        root.run("WAIT FOR INDEXER").await;
        assert!(kills >= 4 && lacking(&root).await.is_empty(), "{kills} kills");
        assert_eq!(root.run("SELECT head - indexed FROM system.branches").await, ["0"]);
        node.cut_power().await;
    });
}
