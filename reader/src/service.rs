//! What this reader does for the others.

use async_trait::async_trait;
use quire_model::threads::blocking;
use quire_proto::{
    CancelRequest, ConsumersReply, ConsumersRequest, Empty, QueriesReply, QueriesRequest, Refusal, SearchReply,
    SearchRequest,
};

use crate::Reader;

#[async_trait]
impl quire_proto::Reader for Reader {
    async fn consumers(&self, request: ConsumersRequest) -> Result<ConsumersReply, Refusal> {
        self.lease.held_when(|view| view.catalog.version >= request.catalog_version).await?;
        Ok(self.consumers_progress().await)
    }

    async fn queries(&self, _: QueriesRequest) -> Result<QueriesReply, Refusal> {
        Ok(QueriesReply { queries: self.running.queries(self.lease.node(), &self.catalog()) })
    }

    async fn cancel(&self, request: CancelRequest) -> Result<Empty, Refusal> {
        let running = self.running.clone();
        let cancel = move || {
            running.cancel(request.id);
            Ok(Empty {})
        };
        Ok(blocking(cancel).await?)
    }

    async fn search(&self, request: SearchRequest) -> Result<SearchReply, Refusal> {
        Ok(self.engine.search(request).await?)
    }
}
