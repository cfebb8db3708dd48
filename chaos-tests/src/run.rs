//! One run: clients work while rounds of faults strike, and then the mended cluster is read.

use std::time::Duration;

use quire_model::Result;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::cluster::{Cluster, Plan, READERS};
use crate::faults::{Scenario, Striker};
use crate::history::History;
use crate::workload::Workload;

/// Rounds begin until the duration has passed, and there is at least one. An error means that the run did not start.
pub async fn run(plan: Plan, scenario: Scenario, seed: u64, duration: Duration) -> Result<History> {
    let (mut cluster, mut random) = (Cluster::start(plan).await?, StdRng::seed_from_u64(seed));
    let workload = Workload::prepare(READERS.map(|reader| cluster.door(reader)).collect()).await?;
    let (mut striker, mut faults) = (
        Striker {
            cluster: &mut cluster,
            workload: &workload,
            random: &mut random,
            told: Vec::new(),
            tolerated: Vec::new(),
        },
        Vec::new(),
    );
    let rounds = async {
        let _stop = workload.stop.clone().drop_guard();
        striker.hold(0.5..1.0).await;
        loop {
            let (began, struck) = (workload.now(), striker.round(scenario).await);
            let told = std::mem::take(&mut striker.told);
            faults.extend((!told.is_empty()).then(|| (began..workload.now(), told.join("; "))));
            struck?;
            striker.cluster.whole().await?;
            striker.hold(0.3..0.8).await;
            if workload.now() >= duration {
                return Result::<()>::Ok(());
            }
        }
    };
    let ((), struck) = futures::join!(workload.run(seed), rounds);
    let tolerated = striker.tolerated;
    let ending = async {
        struck?;
        let stored = workload.finish(&mut random).await;
        cluster.check_running().and(stored)
    };
    let ending = ending.await;
    cluster.stop().await;
    Ok(History { events: workload.events.take(), faults, tolerated, ending })
}
