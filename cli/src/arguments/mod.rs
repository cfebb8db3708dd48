//! The commands and their flags.

mod sources;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use quire_connectors::{DateFormat, DecimalMark, Encoding};
use tonic::codegen::http::uri::Authority;
use url::Url;

pub use self::sources::parse;

/// A database that can say what was known, when, and from whom.
#[derive(Parser)]
#[command(name = "quire", version)]
struct Program {
    /// A TOML file whose keys are these flags
    #[arg(long, global = true, value_name = "FILE", env = "QUIRE_CONFIG")]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a node
    Serve(Serve),
    /// Run statements, or open a shell
    Sql(Sql),
    /// Load CSV, TSV, JSON, JSON Lines or Parquet files, plain or gzipped, in one transaction
    Load(Load),
    /// Show the cluster, or change its coordinators
    Cluster(Cluster),
    /// Copy the cluster, as root, while it runs; a second backup to the same place copies only what is new
    Backup(Backup),
    /// Fill an empty --data folder or --object-store from a backup
    Restore(Restore),
    /// Verify every checksum and reference of a store or a backup
    Check {
        /// file:///path, s3://bucket/prefix or gs://bucket/prefix
        #[arg(value_name = "URL", value_parser = store)]
        place: Url,
    },
    /// Serve MCP on standard input and output
    Mcp(Connect),
    /// Take a tour on a temporary node
    Demo,
}

#[derive(Args)]
pub struct Serve {
    /// This node's folder
    #[arg(long, value_name = "DIR", default_value = "./quire-data")]
    pub data: PathBuf,
    /// The roles to run
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "coordinator,writer,reader,indexer")]
    pub roles: Vec<Role>,
    /// Where Flight SQL and gRPC listen
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8815")]
    pub flight_addr: String,
    /// Where /healthz, /readyz and /metrics listen, and on a reader the HTTP API and /mcp
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8817")]
    pub http_addr: String,
    /// Where the Postgres wire listens
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8816")]
    pub pg_addr: String,
    /// Where other nodes connect, once there is a --cluster-secret
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8818")]
    pub peer_addr: String,
    /// Where other nodes reach this one, and so its name [default: --peer-addr]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    pub advertise_addr: Option<String>,
    /// The coordinators' advertised addresses; at the first start they form the group [default: this node]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = address)]
    pub coordinators: Vec<String>,
    /// The same on every node; without it the peer port is closed
    #[arg(long, value_name = "TEXT", hide_default_value = true)]
    pub cluster_secret: Option<String>,
    /// How long a node may serve without hearing from the coordinators
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = lease)]
    pub lease: Duration,
    /// Let new coordinators take over a store that holds a cluster, and fence that one
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub recover: bool,
    /// For the chaos tests: a file with the microseconds to add to the clock
    #[arg(long, hide = true)]
    pub clock_skew_file: Option<PathBuf>,
    /// The default of the setting `durability`
    #[arg(long, value_parser = ["sync", "async"], default_value = "sync")]
    pub durability: String,
    #[command(flatten)]
    pub tls: TlsFiles,
    /// The name in every peer's certificate [default: the host of its advertised address]
    #[arg(long, value_name = "NAME")]
    pub peer_tls_name: Option<String>,
    /// How the log's lines are written
    #[arg(long, default_value = "text")]
    pub log_format: LogFormat,
    /// The URL of an OpenID Connect issuer, whose tokens then log in
    #[arg(long, value_name = "URL")]
    pub oidc_issuer: Option<String>,
    /// What a token's `aud` must be or hold
    #[arg(long, value_name = "NAME")]
    pub oidc_audience: Option<String>,
    /// The claim that lists a token's roles, such as realm_access.roles [default: roles]
    #[arg(long, value_name = "CLAIM")]
    pub oidc_roles_claim: Option<String>,
    #[command(flatten)]
    pub resources: Resources,
}

impl Serve {
    pub fn name(&self) -> &str {
        self.advertise_addr.as_ref().unwrap_or(&self.peer_addr)
    }

    fn check_cluster(&self) -> Result<(), &'static str> {
        let has_all_roles = Role::value_variants().iter().all(|role| self.roles.contains(role));
        let has_others = !has_all_roles || self.coordinators.iter().any(|name| name != self.name());
        let is_reachable =
            self.name().parse().ok().is_none_or(|at: SocketAddr| !at.ip().is_unspecified() && at.port() > 0);
        let is_listed = self.coordinators.is_empty() || self.coordinators.iter().any(|name| name == self.name());
        Err(match &self.cluster_secret {
            None if has_others => "a node that works with others needs --cluster-secret",
            _ if has_others && self.resources.object_store.is_none() => {
                "a node that works with others needs --object-store"
            }
            _ if is_listed && !self.roles.contains(&Role::Coordinator) => {
                "a node that is no coordinator needs --coordinators, without its own address"
            }
            _ if self.recover && self.resources.object_store.is_none() => "--recover needs --object-store",
            Some(secret) if secret.is_empty() => "--cluster-secret is empty",
            Some(_) if !is_reachable => "other nodes cannot connect to this --peer-addr; give --advertise-addr",
            _ => return Ok(()),
        })
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub struct Backup {
    /// file:///path, s3://bucket/prefix or gs://bucket/prefix, as this machine reaches it
    #[arg(value_name = "URL", value_parser = store)]
    pub to: Url,
    #[command(flatten)]
    pub connect: Connect,
}

#[derive(Args)]
pub struct Restore {
    /// The backup
    #[arg(value_name = "URL", value_parser = store)]
    pub from: Url,
    /// The folder of a node that is to run alone
    #[arg(long, value_name = "DIR", default_value = "./quire-data")]
    pub data: PathBuf,
    /// The store of a new cluster, in place of that folder
    #[arg(long, value_name = "URL", value_parser = store)]
    pub object_store: Option<Url>,
}

#[derive(Args)]
pub struct Cluster {
    #[command(subcommand)]
    pub action: ClusterAction,
    #[command(flatten)]
    pub connect: Connect,
}

#[derive(Subcommand)]
pub enum ClusterAction {
    /// List the nodes, and each branch's writer
    Status,
    /// Give a running coordinator a vote, once it has caught up
    Add {
        /// Its advertised address
        node: String,
    },
    /// Take a coordinator's vote away, or forget a node that has stopped
    Remove {
        /// Its advertised address
        node: String,
    },
}

#[derive(Args, Default)]
pub struct TlsFiles {
    /// This side's certificate and its chain, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// The CA that has signed the other side's certificate, as PEM
    #[arg(long, value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
}

impl TlsFiles {
    /// The certificate and its key.
    pub fn identity(&self) -> Option<(&Path, &Path)> {
        self.tls_cert.as_deref().zip(self.tls_key.as_deref())
    }

    pub fn are_given(&self) -> bool {
        self.tls_cert.is_some() || self.tls_ca.is_some()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Role {
    Coordinator,
    Writer,
    Reader,
    Indexer,
}

#[derive(Args, Clone, Default)]
pub struct Resources {
    /// file:///path, s3://bucket/prefix or gs://bucket/prefix [default: objects/ in the node's folder]
    #[arg(long, value_name = "URL", value_parser = store)]
    pub object_store: Option<Url>,
    /// Such as 512MiB; at least 64MiB [default: half of the machine's or container's memory]
    #[arg(long, value_name = "SIZE", value_parser = memory_size)]
    pub memory_limit: Option<ByteSize>,
    /// The most disk that the cache of --object-store takes: 0, or at least 64MiB [default: 10GiB]
    #[arg(long, value_name = "SIZE", value_parser = cache_size)]
    pub cache_size: Option<ByteSize>,
    /// How much disk queries may spill to [default: 50GiB]
    #[arg(long, value_name = "SIZE")]
    pub spill_limit: Option<ByteSize>,
    /// How many bitmap operations one caller's rules may cost on a table [default: 100000]
    #[arg(long, value_name = "N")]
    pub acl_budget: Option<usize>,
}

#[derive(Args, Default)]
pub struct Connect {
    /// The server; the password comes from QUIRE_PASSWORD [default: grpc://127.0.0.1:8815]
    #[arg(long, value_name = "grpc://HOST:PORT", value_parser = url)]
    pub url: Option<String>,
    /// Run a node of its own on this folder, in place of connecting
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// Who logs in [default: whom the token or the certificate names, or else root]
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// The namespace to start in
    #[arg(long, value_name = "NAME")]
    pub namespace: Option<String>,
    /// The database to start in
    #[arg(long, value_name = "NAME")]
    pub database: Option<String>,
    /// The branch to start in
    #[arg(long, value_name = "NAME")]
    pub branch: Option<String>,
    #[command(flatten, next_help_heading = "With grpc+tls://")]
    pub tls: TlsFiles,
    #[command(flatten, next_help_heading = "With --data")]
    pub resources: Resources,
}

#[derive(Args)]
pub struct Sql {
    /// Statements to run
    #[arg(short, long, value_name = "TEXT", conflicts_with = "file", allow_hyphen_values = true)]
    pub command: Option<String>,
    /// A file of statements to run
    #[arg(short, long, value_name = "FILE")]
    pub file: Option<PathBuf>,
    /// A value for $NAME or $1, such as low=5 or city='"Oslo"'
    #[arg(long, value_name = "NAME=JSON", value_parser = parameter)]
    pub param: Vec<(String, String)>,
    /// Values from the environment or the configuration file serve many scripts, so they may go unused.
    #[arg(skip)]
    pub has_param_flag: bool,
    /// How rows are printed
    #[arg(long, default_value = "table")]
    pub format: Format,
    #[command(flatten)]
    pub connect: Connect,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Table,
    Csv,
    Jsonl,
}

#[derive(Args)]
pub struct Load {
    /// The files; - is standard input
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
    /// The table
    #[arg(long, value_name = "TABLE")]
    pub into: String,
    /// Create the table if it is missing, with types inferred from the whole of the files
    #[arg(long)]
    pub create: bool,
    /// The primary key of the table that is created
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    pub key: Vec<String>,
    /// Replace the records whose keys exist
    #[arg(long)]
    pub upsert: bool,
    /// Text that means NULL, as an empty cell does
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub null: Option<String>,
    /// One character, or `tab`
    #[arg(long, value_name = "C", value_parser = quire_connectors::delimiter_named)]
    pub delimiter: Option<u8>,
    /// Such as windows-1252 or shift_jis [default: UTF-8, or UTF-16 with a byte-order mark]
    #[arg(long, value_name = "NAME", value_parser = quire_connectors::encoding_named)]
    pub encoding: Option<&'static Encoding>,
    /// dmy, mdy, or a pattern such as %d/%m/%Y
    #[arg(long, value_name = "F")]
    pub date_format: Option<DateFormat>,
    /// point or comma
    #[arg(long, value_name = "MARK")]
    pub decimal_mark: Option<DecimalMark>,
    /// The rows' _source [default: each row's file]
    #[arg(long, value_name = "S")]
    pub source: Option<String>,
    /// The rows' _confidence, from 0 to 1
    #[arg(long, value_name = "X", value_parser = confidence)]
    pub confidence: Option<f64>,
    #[command(flatten)]
    pub connect: Connect,
}

fn cache_size(text: &str) -> Result<ByteSize, String> {
    let is_usable = |size: &ByteSize| !(1..quire_store::cache::MIN_DISK_BYTES).contains(&size.as_u64());
    Some(text.parse()?).filter(is_usable).ok_or_else(|| "expected 0, or at least 64MiB".into())
}

fn memory_size(text: &str) -> Result<ByteSize, String> {
    Some(text.parse()?).filter(|size| *size >= ByteSize::mib(64)).ok_or_else(|| "a node needs at least 64MiB".into())
}

fn store(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| ["file", "s3", "gs"].contains(&url.scheme()));
    url.ok_or("expected file:///absolute/path, s3://bucket/prefix or gs://bucket/prefix")
}

fn address(text: &str) -> Result<String, &'static str> {
    let is_valid = |at: Authority| at.port_u16().is_some() && !at.host().is_empty() && !text.contains('@');
    text.trim().parse().is_ok_and(is_valid).then(|| text.trim().into()).ok_or("expected HOST:PORT")
}

pub fn lease(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(600);
    quire_model::convert::text::duration(text)
        .filter(|lease| allowed.contains(lease))
        .ok_or("expected a time from 1s to 10m")
}

fn url(text: &str) -> Result<String, &'static str> {
    let is_bare = |address: &str| !address.trim_end_matches('/').contains(['@', '/', '?', '#']);
    match text.split_once("://") {
        Some(("grpc" | "grpc+tcp" | "grpc+tls", address)) if is_bare(address) => Ok(text.into()),
        _ => Err("expected grpc://HOST:PORT or grpc+tls://HOST:PORT"),
    }
}

fn parameter(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=JSON")?;
    let value = quire_model::convert::json::valid(value)
        .ok_or("the value is not JSON; text needs double quotes, as in city='\"Oslo\"'")?;
    Ok((name.trim_start_matches('$').into(), value.into()))
}

fn confidence(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..=1.0).contains(value)).ok_or("expected a number from 0 to 1")
}
