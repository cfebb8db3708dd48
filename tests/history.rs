//! Random writes, transactions, definitions, branches, flushes, compactions and restarts, compared with a plain grid
//! at every pair of times.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use quire_writer::Limits;
use rand::prelude::*;

use crate::machine::Machine;
use crate::node::{Client, Running, run, seed, tiny_limits, usual_limits};

const KEYS: i64 = 6;
/// Valid time has a cell for each of these years from 2000, which are past, and then one for "from now on".
const YEARS: i64 = 8;
const NOW: i64 = YEARS;

/// By key and cell: the value, and a number that is the same for the cells of one version.
type Grid = BTreeMap<(i64, i64), (i64, u64)>;

fn year(cell: i64) -> String {
    if cell > NOW { "NULL".into() } else { format!("'{}-01-01'", 2000 + cell) }
}

/// A time inside the cell, which sorts as text among printed times and before `NULL`.
fn inside(cell: i64) -> String {
    format!("{}-06-01", if cell == NOW { 2100 } else { 2000 + cell })
}

/// A random write, and the grid after it; `None` if it must be refused.
fn write(random: &mut StdRng, grid: &Grid) -> (String, Option<Grid>) {
    let (verb, mut after) = (random.random_range(0..7), grid.clone());
    let (key, value, version) = (random.random_range(0..KEYS), random.random_range(1..100), random.random::<u64>());
    // The grid knows nothing of the time between its years and now, so an insert, which would see that, stays out.
    let (start, last_end) = (random.random_range(0..YEARS), if verb < 2 { YEARS } else { NOW + 1 });
    let end = Some(random.random_range(start + 1..=last_end))
        .map(|end| if end == YEARS && verb >= 2 { NOW + 1 } else { end });
    let cells: Option<Range<i64>> = end.filter(|_| verb == 1 || random.random_bool(0.7)).map(|end| start..end);
    let (from, to) =
        cells.as_ref().map_or(("NULL".into(), "NULL".into()), |cells| (year(cells.start), year(cells.end)));
    let portion = cells.as_ref().map(|_| format!("FOR PORTION OF VALID_TIME FROM {from} TO {to}")).unwrap_or_default();
    let cells = cells.unwrap_or(NOW..NOW + 1);
    let values = format!("INTO t (k, v, _valid_from, _valid_to) VALUES ({key}, {value}, {from}, {to})");
    let put = |grid: &mut Grid, cells: Range<i64>| grid.extend(cells.map(|cell| ((key, cell), (value, version))));
    let (filter, picks): (_, &dyn Fn(i64, i64) -> bool) = match random.random_bool(0.5) {
        true => (format!("k = {key}"), &|held, _| held == key),
        false => (format!("v % 3 = {}", value % 3), &|_, held| held % 3 == value % 3),
    };
    let is_picked = |(key, cell): &(i64, i64), (value, _): &(i64, u64)| cells.contains(cell) && picks(*key, *value);
    match verb {
        0 => {
            let is_free = cells.clone().all(|cell| !grid.contains_key(&(key, cell)));
            put(&mut after, cells);
            (format!("INSERT {values}"), is_free.then_some(after))
        }
        1 => {
            let version_in = |cell| grid.get(&(key, cell)).map(|(_, version)| *version);
            let begins = |cell: &i64| version_in(*cell).is_some() && version_in(*cell) != version_in(cell - 1);
            put(&mut after, cells.start..cells.clone().skip(1).find(begins).unwrap_or(cells.end));
            (format!("UPSERT {values} UNTIL NEXT"), Some(after))
        }
        2 | 3 => {
            put(&mut after, cells);
            (format!("UPSERT {values}"), Some(after))
        }
        4 | 5 => {
            for (_, held) in after.iter_mut().filter(|(place, held)| is_picked(place, held)) {
                *held = (held.0 + value, held.1 ^ version);
            }
            (format!("UPDATE t {portion} SET v = v + {value} WHERE {filter}"), Some(after))
        }
        _ => {
            after.retain(|place, held| !is_picked(place, held));
            (format!("DELETE FROM t {portion} WHERE {filter}"), Some(after))
        }
    }
}

#[derive(Clone)]
struct Commit {
    id: u64,
    grid: Grid,
    /// Everything that was believed as of it, as it was first answered.
    answer: Vec<Vec<String>>,
}

struct Branch {
    name: String,
    commits: Vec<Commit>,
}

impl Branch {
    fn grid(&self) -> Grid {
        self.commits.last().map(|commit| commit.grid.clone()).unwrap_or_default()
    }

    async fn connect(&self, node: &Running) -> Client {
        let db = node.connect();
        db.run(&format!("USE BRANCH {}", self.name)).await;
        db
    }
}

/// Rows of key, value, and the ends of the valid period, as cells with their values. A cell held twice shows twice.
fn cells<'a>(rows: impl Iterator<Item = &'a Vec<String>>) -> Vec<((i64, i64), i64)> {
    let held = |row: &'a Vec<String>| {
        let inside = (0..=NOW)
            .filter(|cell| (row[2] == "NULL" && *cell == NOW) || (row[2] <= inside(*cell) && inside(*cell) < row[3]));
        inside.map(|cell| ((row[0].parse().unwrap(), cell), row[1].parse().unwrap()))
    };
    let mut cells: Vec<_> = rows.flat_map(held).collect();
    cells.sort_unstable();
    cells
}

fn values(grid: &Grid) -> Vec<((i64, i64), i64)> {
    grid.iter().map(|(place, (value, _))| (*place, *value)).collect()
}

async fn believed(db: &Client, when: &str) -> Vec<Vec<String>> {
    let fields = "k, v, _valid_from, _valid_to, _system_from, _system_to, _commit";
    db.table(&format!("SELECT {fields} FROM t {when} FOR VALID_TIME ALL ORDER BY 1, 5, 3")).await.unwrap().1
}

async fn check_present(db: &Client, grid: &Grid, step: &str) {
    assert_eq!(cells(believed(db, "").await.iter()), values(grid), "after {step}");
    let now = grid.iter().filter(|((_, cell), _)| *cell == NOW).map(|((key, _), (value, _))| format!("{key} {value}"));
    assert_eq!(db.run("SELECT k, v FROM t ORDER BY k").await, now.collect::<Vec<_>>(), "after {step}");
}

async fn check_past(db: &Client, commits: &[Commit], random: &mut StdRng) {
    let times = db.table("SELECT commit_id, committed_at FROM system.commits ORDER BY 1").await.unwrap().1;
    assert!(times.iter().map(|row| row[0].parse::<u64>().unwrap()).eq(commits.iter().map(|commit| commit.id)));
    // Times print with no trailing zeros, so they are compared as numbers.
    let micros = |time: &String| quire_model::convert::text::instant(time).map_or(i64::MAX, |time| time.micros);
    let everything = believed(db, "FOR SYSTEM_TIME ALL").await;
    for (Commit { id, grid, answer }, time) in commits.iter().zip(times.iter().map(|row| &row[1])) {
        assert_eq!(&believed(db, &format!("FOR SYSTEM_TIME AS OF COMMIT {id}")).await, answer, "commit {id}");
        let then = everything.iter().filter(|row| (micros(&row[4])..micros(&row[5])).contains(&micros(time)));
        assert_eq!(cells(then), values(grid), "commit {id}, in the whole history");
        let (key, cell) = (random.random_range(0..KEYS), random.random_range(0..=NOW));
        let valid = if cell == NOW { String::new() } else { format!("FOR VALID_TIME AS OF '{}'", inside(cell)) };
        let query = format!("SELECT v FROM t FOR SYSTEM_TIME AS OF '{time}' {valid} WHERE k = {key}");
        assert_eq!(
            db.run(&query).await,
            Vec::from_iter(grid.get(&(key, cell)).map(|held| held.0.to_string())),
            "{query}"
        );
    }
}

/// One write, or a transaction of several. Returns the grid that was committed, if one was.
async fn change(db: &Client, mut grid: Grid, random: &mut StdRng) -> Option<Grid> {
    let attempt = async |grid: &Grid, random: &mut StdRng| {
        let (statement, expected) = write(random, grid);
        let outcome = db.attempt(&statement).await.map(drop).map_err(|refusal| refusal.code.sqlstate());
        assert_eq!(outcome, expected.as_ref().map(drop).ok_or("23505"), "{statement}");
        if let Some(expected) = &expected {
            check_present(db, expected, &statement).await;
        }
        expected
    };
    if random.random_bool(0.7) {
        return attempt(&grid, random).await;
    }
    db.run("BEGIN; DELETE FROM t WHERE false").await;
    for _ in 0..random.random_range(1..6) {
        db.run("SAVEPOINT s").await;
        match attempt(&grid, random).await.filter(|_| random.random_bool(0.85)) {
            Some(after) => grid = after,
            None => drop(db.run("ROLLBACK TO s").await),
        }
    }
    let commits = random.random_bool(0.85);
    db.run(if commits { "COMMIT" } else { "ROLLBACK" }).await;
    commits.then_some(grid)
}

async fn follow_the_grid(limits: Limits, index_every: Option<Duration>, mut random: StdRng, steps: usize) {
    let machine = Machine::new();
    machine.state.lock().index_every = index_every;
    let mut node = Running::start(&machine, limits).await.unwrap();
    node.connect().run("DEFINE TABLE t (k int PRIMARY KEY, v int, spare int)").await;
    let mut branches = vec![Branch { name: "main".into(), commits: Vec::new() }];
    for step in 0..steps {
        let place = random.random_range(0..branches.len());
        let (db, branch) = (branches[place].connect(&node).await, &mut branches[place]);
        if let Some(grid) = change(&db, branch.grid(), &mut random).await {
            let id = db.run("SELECT last_commit_id()").await[0].parse().unwrap();
            let answer = believed(&db, "").await;
            assert_eq!(cells(answer.iter()), values(&grid), "commit {id}");
            branch.commits.push(Commit { id, grid, answer });
        }
        match random.random_range(0..40) {
            0..=5 => drop(db.run("FLUSH").await),
            6..=8 => drop(db.run("COMPACT").await),
            9..=10 => drop(db.run("WAIT FOR INDEXER").await),
            11 => {
                drop(db.run(&format!("DROP FIELD spare ON t; DEFINE FIELD spare ON t TYPE int DEFAULT {step}")).await)
            }
            12..=13 => node = node.crash().await,
            14..=16 if !branch.commits.is_empty() => {
                let kept = random.random_range(1..=branch.commits.len());
                let is_latest = kept == branch.commits.len();
                let point =
                    if is_latest { String::new() } else { format!("AS OF COMMIT {}", branch.commits[kept - 1].id) };
                db.run(&format!("DEFINE BRANCH b{step} {point}")).await;
                let commits = branch.commits[..kept].to_vec();
                branches.push(Branch { name: format!("b{step}"), commits });
            }
            _ => {}
        }
        drop(db);
        if branches.len() > 3 {
            let dropped = branches.remove(random.random_range(1..3));
            check_past(&dropped.connect(&node).await, &dropped.commits, &mut random).await;
            node.connect().run(&format!("DROP BRANCH {}; WAIT FOR INDEXER", dropped.name)).await;
        }
    }
    for upkeep in ["WAIT FOR INDEXER", "COMPACT"] {
        node = node.crash().await;
        for branch in &branches {
            let db = branch.connect(&node).await;
            db.run(upkeep).await;
            check_present(&db, &branch.grid(), upkeep).await;
            check_past(&db, &branch.commits, &mut random).await;
        }
    }
    node.cut_power().await;
}

#[test]
fn small_writes_match_the_grid_at_every_pair_of_times() {
    run(follow_the_grid(usual_limits(), None, StdRng::seed_from_u64(seed()), 100));
}

#[test]
fn staged_writes_match_the_grid_while_the_indexer_works() {
    run(follow_the_grid(tiny_limits(), Some(Duration::from_millis(20)), StdRng::seed_from_u64(seed() + 1), 70));
}
