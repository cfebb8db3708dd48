//! `quire cluster`, which stands for a few statements.

use std::time::Instant;

use quire_model::Result;

use crate::arguments::{Cluster, ClusterAction, Format};
use crate::client::Client;
use crate::print::print;

const NODES: &str = "SELECT * FROM system.nodes ORDER BY node";
const BRANCHES: &str = "SELECT branch, writer, epoch, head, indexed FROM system.branches ORDER BY branch";

pub async fn run(Cluster { action, connect }: Cluster) -> Result<()> {
    let mut client = Client::connect(&connect).await?;
    let outcome = act(&mut client, action).await;
    client.close().await;
    outcome
}

async fn act(client: &mut Client, action: ClusterAction) -> Result<()> {
    let (verb, node) = match action {
        ClusterAction::Status => return show(client, &[NODES, BRANCHES]).await,
        ClusterAction::Add { node } => ("ADD", node),
        ClusterAction::Remove { node } => ("REMOVE", node),
    };
    client.run(&format!("ALTER CLUSTER {verb} '{}'", node.replace('\'', "''"))).await?;
    show(client, &[NODES]).await
}

async fn show(client: &mut Client, queries: &[&str]) -> Result<()> {
    for query in queries {
        let started = Instant::now();
        print(client.run(query).await?, Format::Table, started).await?;
    }
    Ok(())
}
