//! The scenarios. A round of one strikes the cluster, holds for a while, and mends it.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use nix::sys::signal::Signal;
use quire_model::{Code, Result};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use tokio::time::sleep;

use crate::cluster::{COORDINATORS, Cluster, INDEXERS, NODES, READERS, WRITERS, label};
use crate::history::BRANCHES;
use crate::network::{Party, STORE};
use crate::session::{Session, UPKEEP_PATIENCES, eventually};
use crate::workload::{LOAD_TAKES, Workload};
use crate::{damage, spread};

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Scenario {
    /// No fault
    None,
    /// A branch's writer gets SIGKILL
    WriterKilled,
    /// A branch's writer gets SIGKILL, and its folder is deleted
    WriterLost,
    /// A branch's writer gets SIGSTOP for longer than its lease
    WriterPaused,
    /// Raft's leader gets SIGKILL
    LeaderKilled,
    /// A coordinator gets SIGKILL, and its folder is deleted
    CoordinatorLost,
    /// Two of three coordinators are killed, or cut off
    QuorumLost,
    /// A writer is cut from the coordinators only, or from everything in one direction only
    WriterCut,
    /// A reader is cut from the coordinators or from everything, while its clients still reach it
    ReaderCut,
    /// A reader gets SIGKILL during a bulk load
    ReaderKilled,
    /// A reader is killed or paused while it shares the other's queries
    QuerySplit,
    /// One indexer or both get SIGKILL during a compaction
    IndexerKilled,
    /// The store is slow, fails calls, loses replies, or is gone
    StoreFailing,
    /// A writer or Raft's leader is cut from the store alone; the others must take its work over meanwhile
    StoreCut,
    /// Clocks are wrong by up to an hour and jump, and a writer is killed meanwhile
    ClocksSkewed,
    /// Bytes change in a WAL, a segment, side files and a reader's cache folder
    BytesDamaged,
    /// Every node gets SIGKILL at once
    AllKilled,
    /// Each coordinator, writer and indexer in turn gets SIGTERM; no client may see an error
    RollingRestart,
    /// A reader is killed or paused, and while Kafka moves its partitions, so are the writer and the other reader
    ConsumersStruck,
    /// Any of these in each round, at times under a failing store or wrong clocks too
    Mixed,
}

impl Scenario {
    pub fn name(self) -> String {
        self.to_possible_value().map_or(String::new(), |value| value.get_name().into())
    }

    pub fn has_consumer(self) -> bool {
        matches!(self, Self::ConsumersStruck | Self::Mixed)
    }

    /// The errors that a client may see.
    fn tolerated(self) -> Vec<Code> {
        let passing = [Code::Conflict, Code::OutcomeUnknown, Code::Unavailable, Code::QueueFull];
        match self {
            Self::None | Self::RollingRestart => vec![Code::Conflict],
            Self::ReaderKilled | Self::QuerySplit | Self::AllKilled | Self::ConsumersStruck => {
                [&passing[..], &[Code::ConnectionLost]].concat()
            }
            Self::BytesDamaged => [&passing[..], &[Code::ConnectionLost, Code::Damaged]].concat(),
            _ => passing.into(),
        }
    }
}

pub(crate) struct Striker<'a> {
    pub cluster: &'a mut Cluster,
    pub workload: &'a Workload,
    pub random: &'a mut StdRng,
    /// What the round has done so far.
    pub told: Vec<String>,
    /// The errors that the rounds so far may cause.
    pub tolerated: Vec<Code>,
}

impl Striker<'_> {
    /// Waits for a number of leases in this range.
    pub async fn hold(&mut self, leases: Range<f64>) {
        sleep(self.cluster.plan.lease.mul_f64(self.random.random_range(leases))).await;
    }

    pub async fn round(&mut self, mut scenario: Scenario) -> Result<()> {
        if scenario == Scenario::Mixed {
            let single =
                Scenario::value_variants().iter().filter(|one| ![Scenario::None, Scenario::Mixed].contains(one));
            scenario = Vec::from_iter(single.copied()).choose(self.random).copied().unwrap_or(Scenario::None);
            match self.random.random_range(0..4) {
                0 => {
                    self.tolerated.extend(Scenario::StoreFailing.tolerated());
                    self.upset_store(0..3);
                }
                1 => self.skew_clocks()?,
                _ => {}
            }
        }
        self.tolerated.extend(scenario.tolerated());
        self.strike(scenario).await?;
        self.cluster.heal()
    }

    async fn kill(&mut self, nodes: &[Party]) -> Result<()> {
        self.told.push(format!("kill {}", Vec::from_iter(nodes.iter().copied().map(label)).join(", ")));
        self.cluster.kill(nodes.iter().copied()).await
    }

    fn pause(&mut self, node: Party) -> Result<()> {
        self.told.push(format!("pause {}", label(node)));
        self.cluster.signal(node, Signal::SIGSTOP)
    }

    async fn kill_or_pause(&mut self, node: Party) -> Result<()> {
        if self.random.random_bool(0.5) { self.kill(&[node]).await } else { self.pause(node) }
    }

    /// A member's session lasts about a lease. So the first reader's partitions are moving when the writer is struck, and
    /// are moving back, perhaps to a member that wakes with a batch in hand, when the other reader is.
    async fn strike_consumers(&mut self, reader: Party) -> Result<()> {
        let writer = self.cluster.writer_of(BRANCHES[0]).await?;
        self.kill_or_pause(reader).await?;
        self.hold(0.8..2.0).await;
        self.kill_or_pause(writer).await?;
        self.hold(0.5..2.0).await;
        self.cluster.heal()?;
        self.hold(0.2..1.2).await;
        self.kill_or_pause(READERS.start + READERS.end - 1 - reader).await
    }

    async fn lose(&mut self, node: Party) -> Result<()> {
        self.kill(&[node]).await?;
        self.told.push("delete its folder".into());
        Ok(std::fs::remove_dir_all(self.cluster.folder(node))?)
    }

    fn cut(&mut self, node: Party, others: &[Party], (outward, inward): (bool, bool)) {
        let name = |other: &Party| if *other == STORE { "the store".into() } else { label(*other) };
        let arrow = [["", "←"], ["→", "↔"]][usize::from(outward)][usize::from(inward)];
        self.told.push(format!("cut {} {arrow} {}", label(node), Vec::from_iter(others.iter().map(name)).join(", ")));
        self.cluster.network.conditions.send_modify(|now| {
            now.cuts.extend(others.iter().filter(|_| outward).map(|other| (node, *other)));
            now.cuts.extend(others.iter().filter(|_| inward).map(|other| (*other, node)));
        });
    }

    fn upset_store(&mut self, kinds: Range<u32>) {
        let (kind, share) = (self.random.random_range(kinds), self.random.random_range(0.05..0.4));
        let (delay, mut now) =
            (self.cluster.plan.lease.mul_f64(share / 2.0), self.cluster.network.conditions.borrow().clone());
        let told;
        (told, now.delay, now.failing, now.losing) = match kind {
            0 => (format!("each call to the store takes {delay:.0?} more"), delay, 0.0, 0.0),
            1 => (format!("the store fails {:.0}% of calls", 100.0 * share), Duration::ZERO, share, 0.0),
            2 => (format!("the store loses {:.0}% of replies", 100.0 * share), Duration::ZERO, 0.0, share),
            3 => ("the store fails every call".into(), Duration::ZERO, 1.0, 0.0),
            _ => ("the store loses every reply".into(), Duration::ZERO, 0.0, 1.0),
        };
        self.told.push(told);
        self.cluster.network.conditions.send_replace(now);
    }

    fn skew_clocks(&mut self) -> Result<()> {
        let most: i64 = [200_000, 10_000_000, 3_600_000_000][self.random.random_range(0..3)];
        self.told.push(format!("set each clock wrong by up to {:?}", Duration::from_micros(most as u64)));
        NODES.into_iter().try_for_each(|node| self.cluster.skew(node, self.random.random_range(-most..most)))
    }

    async fn strike(&mut self, scenario: Scenario) -> Result<()> {
        let branch = BRANCHES[self.random.random_range(0..BRANCHES.len())];
        let (writer, reader) = (self.cluster.writer_of(branch).await?, self.random.random_range(READERS));
        let all_but = |node| Vec::from_iter(NODES.chain([STORE]).filter(|other| *other != node));
        let (coordinators, coin) = (Vec::from_iter(COORDINATORS), self.random.random_bool(0.5));
        // Some faults end before a lease lapses, and others after. Those that are no fault unless it lapses last longer.
        let mut leases = 0.2..2.5;
        match scenario {
            Scenario::None | Scenario::Mixed => {}
            Scenario::WriterKilled => self.kill(&[writer]).await?,
            Scenario::WriterLost => self.lose(writer).await?,
            Scenario::WriterPaused => {
                self.pause(writer)?;
                leases = 1.1..3.0;
            }
            Scenario::LeaderKilled => self.kill(&[self.cluster.leader().await?]).await?,
            Scenario::CoordinatorLost => {
                let node = if coin { self.cluster.leader().await? } else { self.random.random_range(COORDINATORS) };
                self.lose(node).await?;
            }
            Scenario::QuorumLost => {
                let mut two = coordinators.clone();
                two.remove(self.random.random_range(0..two.len()));
                match coin {
                    true => self.kill(&two).await?,
                    false => two.into_iter().for_each(|node| self.cut(node, &all_but(node), (true, true))),
                }
                leases = 1.0..5.0;
            }
            Scenario::WriterCut => {
                let ways = [(true, true), (true, false), (false, true)][self.random.random_range(0..3)];
                self.cut(writer, &if coin || ways == (true, true) { coordinators } else { all_but(writer) }, ways);
                leases = 1.1..3.5;
            }
            Scenario::ReaderCut => {
                self.cut(reader, &if coin { coordinators } else { all_but(reader) }, (true, true));
                leases = 1.1..3.5;
            }
            Scenario::ReaderKilled => {
                let mut loader = self.workload.caller(reader - READERS.start, "root", branch);
                let _ = loader.load().await;
                let after = LOAD_TAKES.mul_f64(self.random.random_range(0.3..1.3));
                futures::join!(loader.load(), self.kill_after(after, vec![reader])).1?;
            }
            Scenario::QuerySplit => {
                let mut root =
                    Session::new(self.cluster.door(READERS.start + READERS.end - 1 - reader), "root", "main");
                spread::prepare(&mut root).await?;
                let strike = async {
                    self.hold(0.02..0.3).await;
                    self.kill_or_pause(reader).await
                };
                let (asked, struck) = futures::join!(spread::ask(&mut root, 3), strike);
                asked.and(struck)?;
            }
            Scenario::IndexerKilled => {
                let nodes = if coin { INDEXERS.collect() } else { vec![self.random.random_range(INDEXERS)] };
                let (mut caller, after) = (self.workload.caller(0, "root", branch), self.random.random_range(20..400));
                let _ = caller.load().await;
                futures::join!(caller.upkeep("COMPACT"), self.kill_after(Duration::from_millis(after), nodes)).1?;
            }
            Scenario::StoreFailing => {
                self.upset_store(0..3);
                self.hold(0.5..1.5).await;
                self.upset_store(0..5);
                leases = 0.5..3.5;
            }
            Scenario::StoreCut => {
                self.cut(if coin { writer } else { self.cluster.leader().await? }, &[STORE], (true, true));
                let (mut caller, patience) =
                    (self.workload.caller(0, "root", branch), self.cluster.door(reader).patience());
                for _ in 0..2 {
                    eventually(2 * patience, async || caller.append(false).await.and(caller.upkeep("FLUSH").await))
                        .await?;
                    self.hold(0.2..0.5).await;
                }
            }
            Scenario::ClocksSkewed => {
                for _ in 0..3 {
                    self.skew_clocks()?;
                    self.hold(0.1..0.5).await;
                }
                self.kill(&[writer]).await?;
            }
            Scenario::BytesDamaged => return self.damage(branch, writer, reader, coin).await,
            Scenario::AllKilled => self.kill(&Vec::from_iter(NODES)).await?,
            Scenario::ConsumersStruck => self.strike_consumers(reader).await?,
            Scenario::RollingRestart => return self.restart_in_turn().await,
        }
        self.hold(leases).await;
        Ok(())
    }

    async fn kill_after(&mut self, wait: Duration, nodes: Vec<Party>) -> Result<()> {
        sleep(wait).await;
        self.kill(&nodes).await
    }

    async fn restart_in_turn(&mut self) -> Result<()> {
        let mut nodes = Vec::from_iter(COORDINATORS.chain(WRITERS).chain(INDEXERS));
        nodes.shuffle(self.random);
        for node in nodes {
            self.told.push(format!("restart {}", label(node)));
            self.cluster.end([node], Signal::SIGTERM).await?;
            self.cluster.run(node)?;
            self.cluster.whole().await?;
        }
        Ok(())
    }

    /// One of the WAL's two copies is damaged. A segment has one copy, and is put back as an operator would from a backup.
    async fn damage(&mut self, branch: &'static str, writer: Party, reader: Party, is_local: bool) -> Result<()> {
        let (mut caller, patience) = (self.workload.caller(0, "root", branch), self.cluster.door(reader).patience());
        eventually(UPKEEP_PATIENCES * patience, async || caller.upkeep("COMPACT").await).await?;
        self.hold(0.2..0.4).await;
        self.kill(&[writer, reader]).await?;
        let (store, mut paths) = (&self.cluster.store, Vec::new());
        let mut count = damage::files(&self.cluster.folder(reader).join("cache"), self.random)?;
        if is_local {
            count += damage::files(&self.cluster.folder(writer).join("wal"), self.random)?;
        } else {
            // A frame that another follows is on its writer's disk too.
            let frames = damage::objects(store, "wal", &[""]).await?;
            let is_own = |frame: &&String| {
                let copy = Vec::from_iter(frame.split('/').skip(1).take(2)).join("-");
                self.cluster.folder(writer).join("wal").join(copy).exists()
            };
            let own = Vec::from_iter(frames.iter().filter(is_own));
            let is_followed = |frame: &&&String| own.iter().filter(|other| follows(other, frame)).count() > 1;
            paths.extend(own.iter().rfind(is_followed).map(|frame| frame.to_string()));
        }
        for ending in [".text", ".vectors", ".values"] {
            paths.extend(damage::objects(store, "branches", &[ending]).await?.pop());
        }
        for path in &paths {
            damage::object(store, path, self.random).await?;
        }
        let segment = damage::objects(store, "branches", &[".parquet"]).await?.pop().unwrap_or_default();
        let whole = damage::object(store, &segment, self.random).await?;
        self.told.push(format!("change a byte in {count} local files, and in {segment}, {}", paths.join(", ")));
        self.cluster.heal()?;
        self.hold(2.0..3.0).await;
        if let Some(whole) = whole {
            damage::put(&self.cluster.store, &segment, whole).await?;
        }
        // Until then the writer's disk has the only whole copy of a frame.
        for branch in BRANCHES {
            let mut caller = self.workload.caller(0, "root", branch);
            eventually(patience, async || caller.upkeep("FLUSH").await).await?;
        }
        Ok(())
    }
}

/// Whether it is a later object of the same epoch.
fn follows(later: &str, frame: &str) -> bool {
    later > frame && later.rsplit_once('/').map(|(epoch, _)| epoch) == frame.rsplit_once('/').map(|(epoch, _)| epoch)
}
