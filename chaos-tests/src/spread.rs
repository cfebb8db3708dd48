//! Queries that both readers share, whose answers are known.

use quire_model::{Code, Result, refuse};

use crate::session::{Session, eventually};

const ROWS: i64 = 60_000;
const SETTINGS: [&str; 2] = ["SET rows_per_reader = 1000", "SET result_cache = off"];
/// The first sends rows while its other reader may fail, and the second only once that has done its part.
const QUERIES: [&str; 2] =
    ["SELECT n FROM spread", "SELECT sum(a.n) FROM spread a JOIN spread b ON a.n + 1 = b.n + 1 GROUP BY a.n % 7"];

/// Returns once the session's reader would spread the queries.
pub async fn prepare(root: &mut Session) -> Result<()> {
    let (patience, fill) =
        (root.patience, format!("CREATE TABLE IF NOT EXISTS spread AS SELECT value AS n FROM range({ROWS})"));
    let is_spread = async || {
        for statement in [fill.as_str()].into_iter().chain(SETTINGS) {
            root.values(statement).await?;
        }
        for query in QUERIES {
            if !root.values(&format!("EXPLAIN {query}")).await?.contains(&"spread_plan".into()) {
                refuse!(Unavailable, "{query} is not spread");
            }
        }
        Ok(())
    };
    eventually(patience, is_spread).await
}

/// Each answer is whole, or else is an error that says to try again.
pub async fn ask(root: &mut Session, rounds: usize) -> Result<()> {
    for query in QUERIES.repeat(rounds) {
        match root.numbers(query).await.map(|numbers| numbers.iter().sum::<i64>()) {
            Ok(sum) if sum != ROWS * (ROWS - 1) / 2 => refuse!(Internal, "{query} gives values that sum to {sum}"),
            Err(cause) if cause.code != Code::Unavailable => return Err(cause.within(query)),
            _ => {}
        }
    }
    Ok(())
}
