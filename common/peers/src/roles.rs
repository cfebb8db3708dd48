//! Finds a branch's writer and indexer in the roster.

use std::sync::Arc;

use async_trait::async_trait;
use quire_model::{BranchId, Code, Error, Result, error, refuse};
use quire_proto::{
    BlocksReply, BlocksRequest, CancelRequest, CatchUpRequest, CommitReply, CommitRequest, ConsumersReply,
    ConsumersRequest, EditRequest, Empty, FlushRequest, HeadReply, HeadRequest, HoldingsReply, HoldingsRequest,
    Indexer, LastErrorsRequest, Node, QueriesReply, QueriesRequest, Reader, Refusal, ReserveReply, ReserveRequest,
    Role, Roster, SearchReply, SearchRequest, StatusReply, StatusRequest, SyncRequest, TakeTurnRequest, Troubles, Turn,
    Writer,
};
use quire_store::View;

use crate::Peers;
use crate::route::{Effect, is_passing};

/// One try can outlast a request's whole patience, and then be undone by a restart.
const CATCH_UP_TRIES: usize = 3;

type Find = fn(&Roster, u64) -> Option<&str>;

fn writer_of(roster: &Roster, branch: u64) -> Option<&str> {
    roster.assignments.get(&branch).map(|assigned| assigned.writer.as_str())
}

fn indexer_of(roster: &Roster, branch: u64) -> Option<&str> {
    roster.indexer_of(branch).map(|member| member.name.as_str())
}

/// A stranger at a member's address is as good as nobody.
fn passing(refusal: Error) -> Error {
    if refusal.code == Code::WrongLogin { Error { code: Code::Unavailable, ..refusal } } else { refusal }
}

impl Peers {
    /// Calls the node that the roster has for the branch.
    async fn at_branch<T, Role: ?Sized, Call>(
        &self,
        (branch, effect): (u64, Effect),
        (role, find): (&str, Find),
        reach: impl Fn(&str) -> Result<Arc<Role>>,
        call: impl Fn(Arc<Role>) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<T, Refusal>>,
    {
        let attempt = || async {
            let view = self.lease.view();
            if !view.catalog.has_branch(BranchId(branch)) {
                refuse!(UnknownDatabase, "the branch has been dropped");
            }
            let node = find(&view.roster, branch).ok_or_else(|| error!(Unavailable, "no {role} is running"))?;
            let is_replaced = |view: &View| find(&view.roster, branch) != Some(node);
            self.unless_replaced(node, is_replaced, call(reach(node)?)).await.map_err(passing)
        };
        self.insist(effect, attempt).await
    }

    /// It is tried once.
    async fn at_node<T>(&self, node: &str, call: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        let has_ended = |view: &View| view.roster.members.get(node).is_some_and(|member| !member.is_live);
        Ok(self.unless_replaced(node, has_ended, call).await.map_err(passing)?)
    }

    async fn at_writer<T, Call>(
        &self,
        branch: u64,
        effect: Effect,
        call: impl Fn(Arc<dyn Writer>) -> Call,
    ) -> Result<T, Refusal>
    where
        Call: Future<Output = Result<T, Refusal>>,
    {
        let reach = |node: &str| self.reach(node, &self.own.writer, |far| far);
        self.at_branch((branch, effect), ("writer", writer_of), reach, call).await
    }
}

#[async_trait]
impl Writer for Peers {
    async fn head(&self, request: HeadRequest) -> Result<HeadReply, Refusal> {
        self.at_writer(request.branch, Effect::Harmless, |to| async move { to.head(request).await }).await
    }

    async fn commit(&self, mut request: CommitRequest) -> Result<CommitReply, Refusal> {
        if self.wire.is_none() {
            // It is sent once, and so needs neither an id nor a copy.
            return self.own.writer.get()?.commit(request).await;
        }
        let open = self.requests.open(self.lease.view().session);
        request.id = Some(open.id);
        let request = &request;
        self.at_writer(request.branch, Effect::Once, |to| async move { to.commit(request.clone()).await }).await
    }

    async fn sync(&self, request: SyncRequest) -> Result<Empty, Refusal> {
        self.at_writer(request.branch, Effect::Harmless, |to| async move { to.sync(request).await }).await
    }

    async fn flush(&self, request: FlushRequest) -> Result<Empty, Refusal> {
        self.at_writer(request.branch, Effect::Harmless, |to| async move { to.flush(request).await }).await
    }

    async fn edit(&self, request: EditRequest) -> Result<Empty, Refusal> {
        let (effect, request) = (if request.edit.is_some() { Effect::EachTime } else { Effect::Harmless }, &request);
        self.at_writer(request.branch, effect, |to| async move { to.edit(request.clone()).await }).await
    }

    async fn status(&self, request: StatusRequest) -> Result<StatusReply, Refusal> {
        self.at_writer(request.branch, Effect::Harmless, |to| async move { to.status(request).await }).await
    }

    async fn reserve(&self, request: ReserveRequest) -> Result<ReserveReply, Refusal> {
        self.at_writer(request.branch, Effect::Harmless, |to| async move { to.reserve(request).await }).await
    }

    async fn take_turn(&self, request: TakeTurnRequest) -> Result<Turn, Refusal> {
        let request = &request;
        self.at_writer(request.branch, Effect::Harmless, |to| async move { to.take_turn(request.clone()).await }).await
    }

    async fn renew_turn(&self, turn: Turn) -> Result<Empty, Refusal> {
        self.at_writer(turn.branch, Effect::Harmless, |to| async move { to.renew_turn(turn).await }).await
    }

    async fn end_turn(&self, turn: Turn) -> Result<Empty, Refusal> {
        self.at_writer(turn.branch, Effect::Harmless, |to| async move { to.end_turn(turn).await }).await
    }
}

#[async_trait]
impl Indexer for Peers {
    async fn catch_up(&self, request: CatchUpRequest) -> Result<Troubles, Refusal> {
        let reach = |node: &str| self.reach(node, &self.own.indexer, |far| far);
        let call = |to: Arc<dyn Indexer>| async move { to.catch_up(request).await };
        let mut tries_left = CATCH_UP_TRIES;
        loop {
            tries_left -= 1;
            let outcome =
                self.at_branch((request.branch, Effect::Harmless), ("indexer", indexer_of), reach, call).await;
            let has_indexer = indexer_of(&self.lease.view().roster, request.branch).is_some();
            let may_pass = self.wire.is_some() && has_indexer && self.lease.view().holds();
            if tries_left == 0 || !may_pass || !outcome.clone().is_err_and(|refusal| is_passing(&refusal.into())) {
                return outcome;
            }
        }
    }

    async fn last_errors(&self, request: LastErrorsRequest) -> Result<Troubles, Refusal> {
        let reach = |node: &str| self.reach(node, &self.own.indexer, |far| far);
        let call = |to: Arc<dyn Indexer>| async move { to.last_errors(request).await };
        self.at_branch((request.branch, Effect::Harmless), ("indexer", indexer_of), reach, call).await
    }
}

#[async_trait]
impl Node for Peers {
    async fn holdings(&self, request: HoldingsRequest) -> Result<HoldingsReply, Refusal> {
        let (node, to) = (request.node.clone(), self.reach(&request.node, &self.own.node, |far| far)?);
        self.at_node(&node, to.holdings(request)).await
    }

    async fn blocks(&self, request: BlocksRequest) -> Result<BlocksReply, Refusal> {
        let (node, to) = (request.node.clone(), self.reach(&request.node, &self.own.node, |far| far)?);
        self.at_node(&node, to.blocks(request)).await
    }
}

#[async_trait]
impl quire_store::cache::Peers for Peers {
    fn own_name(&self) -> &str {
        self.lease.node()
    }

    fn readers(&self) -> Vec<(String, u64)> {
        self.lease.view().roster.serving(Role::Reader).map(|reader| (reader.name.clone(), reader.session)).collect()
    }

    async fn blocks_of(&self, request: BlocksRequest) -> Result<BlocksReply, Refusal> {
        self.blocks(request).await
    }
}

#[async_trait]
impl Reader for Peers {
    async fn consumers(&self, request: ConsumersRequest) -> Result<ConsumersReply, Refusal> {
        let (node, to) = (request.node.clone(), self.reach(&request.node, &self.own.reader, |far| far)?);
        self.at_node(&node, to.consumers(request)).await
    }

    async fn queries(&self, request: QueriesRequest) -> Result<QueriesReply, Refusal> {
        let (node, to) = (request.node.clone(), self.reach(&request.node, &self.own.reader, |far| far)?);
        self.at_node(&node, to.queries(request)).await
    }

    async fn cancel(&self, request: CancelRequest) -> Result<Empty, Refusal> {
        let (node, to) = (request.node.clone(), self.reach(&request.node, &self.own.reader, |far| far)?);
        self.at_node(&node, to.cancel(request)).await
    }

    async fn search(&self, request: SearchRequest) -> Result<SearchReply, Refusal> {
        let (node, to) = (request.node.clone(), self.reach(&request.node, &self.own.reader, |far| far)?);
        self.at_node(&node, to.search(request)).await
    }
}
