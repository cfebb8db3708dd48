//! Reads the arguments. A flag beats its environment variable, which beats its key in the configuration file.

use std::collections::HashSet;
use std::path::PathBuf;

use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{ArgAction, ArgMatches, CommandFactory, FromArgMatches};
use quire_model::names::suggestion;

use super::{Backup, Cluster, Command, Connect, Load, Program, Restore, Serve, Sql, TlsFiles};

/// Exits with 2 on wrong use.
pub fn parse() -> Command {
    let mut program = Program::command().mut_subcommands(|command| {
        // So that they can follow `cluster status`.
        let has_actions = command.has_subcommands();
        command.mut_args(|argument| {
            let argument = argument.global(has_actions);
            match argument.get_long().map(|flag| format!("QUIRE_{}", flag.to_uppercase().replace('-', "_"))) {
                Some(variable) => argument.env(variable).hide_env(true),
                None => argument,
            }
        })
    });
    let first_look = program.clone().ignore_errors(true).try_get_matches().unwrap_or_default();
    if let Ok(Some(path)) = first_look.try_get_one::<PathBuf>("config") {
        let configured = std::fs::read_to_string(path)
            .map_err(|cause| cause.to_string())
            .and_then(|text| configured(program.clone(), &text));
        program = configured.unwrap_or_else(|cause| {
            program.error(ErrorKind::InvalidValue, format!("{}: {cause}", path.display())).exit()
        });
    }
    let matches = program.get_matches_mut();
    let given = matches.subcommand().map_or(&matches, |(_, given)| given);
    let mut command = Program::from_arg_matches(&matches).unwrap_or_else(|cause| cause.exit()).command;
    if let Some(connect) = connect_of(&mut command) {
        choose_node(connect, given).unwrap_or_else(|cause| program.error(ErrorKind::ArgumentConflict, cause).exit());
    }
    check_variables(&program).unwrap_or_else(|cause| program.error(ErrorKind::UnknownArgument, cause).exit());
    if let Command::Sql(sql) = &mut command {
        sql.has_param_flag = is_flag(given, "param");
    }
    if let Command::Restore(Restore { object_store: store @ Some(_), .. }) = &mut command {
        // A node's environment may name its store, which is not where one who types --data wants the backup.
        match (given.value_source("data"), given.value_source("object_store")) {
            (Some(ValueSource::CommandLine), Some(ValueSource::CommandLine)) => {
                program.error(ErrorKind::ArgumentConflict, "give --data or --object-store, not both").exit()
            }
            (data, store) if data <= store => {}
            _ => *store = None,
        }
    }
    check_pairs(&mut command).unwrap_or_else(|cause| program.error(ErrorKind::MissingRequiredArgument, cause).exit());
    command
}

fn is_flag(given: &ArgMatches, id: &str) -> bool {
    given.value_source(id) == Some(ValueSource::CommandLine)
}

/// A variable that is nearly one of Quire's is taken for a misspelling. Others may be a script's own, or Kubernetes's.
fn check_variables(program: &clap::Command) -> Result<(), String> {
    let flags = program.get_subcommands().flat_map(clap::Command::get_arguments).filter_map(clap::Arg::get_long);
    let known = Vec::from_iter(
        flags.chain(["config", "log", "password", "root-password"]).map(|flag| flag.to_uppercase().replace('-', "_")),
    );
    for name in std::env::vars_os().filter_map(|(name, _)| name.to_str()?.strip_prefix("QUIRE_").map(String::from)) {
        let hint = suggestion(&name, &known).replacen('"', "\"QUIRE_", 1);
        if !known.contains(&name) && !hint.is_empty() {
            return Err(format!("there is no setting {:?}{hint}", format!("QUIRE_{name}")));
        }
    }
    Ok(())
}

fn connect_of(command: &mut Command) -> Option<&mut Connect> {
    match command {
        Command::Sql(Sql { connect, .. })
        | Command::Load(Load { connect, .. })
        | Command::Backup(Backup { connect, .. })
        | Command::Cluster(Cluster { connect, .. })
        | Command::Mcp(connect) => Some(connect),
        _ => None,
    }
}

/// Half of a safeguard is refused. Clap's own `requires` passes over values from the configuration file.
fn check_pairs(command: &mut Command) -> Result<(), &'static str> {
    let check_identity = |tls: &TlsFiles| match tls.tls_cert.is_some() == tls.tls_key.is_some() {
        true => Ok(()),
        false => Err("--tls-cert and --tls-key go together"),
    };
    if let Some(Connect { tls, url, .. }) = connect_of(command) {
        check_identity(tls)?;
        if tls.are_given() && url.as_ref().is_some_and(|url| !url.starts_with("grpc+tls:")) {
            return Err("the --tls-* flags need a grpc+tls:// URL");
        }
    }
    match &*command {
        Command::Serve(Serve { tls, .. }) if let Err(cause) = check_identity(tls) => Err(cause),
        Command::Serve(Serve { tls, .. }) if tls.are_given() && tls.identity().is_none() => {
            Err("--tls-ca needs --tls-cert and --tls-key")
        }
        Command::Serve(serve) if serve.oidc_issuer.is_some() != serve.oidc_audience.is_some() => {
            Err("--oidc-issuer and --oidc-audience go together")
        }
        Command::Serve(serve) if serve.oidc_roles_claim.is_some() && serve.oidc_issuer.is_none() => {
            Err("--oidc-roles-claim needs --oidc-issuer")
        }
        Command::Serve(serve) if serve.peer_tls_name.is_some() && serve.tls.identity().is_none() => {
            Err("--peer-tls-name needs --tls-cert and --tls-key")
        }
        Command::Serve(serve) => serve.check_cluster(),
        _ => Ok(()),
    }
}

/// A server's configuration may name both a folder and a URL; then the more specific source wins, or else the URL.
/// A flag that only the other would use is refused.
fn choose_node(connect: &mut Connect, given: &ArgMatches) -> Result<(), String> {
    match (given.value_source("data"), given.value_source("url")) {
        (Some(ValueSource::CommandLine), Some(ValueSource::CommandLine)) => {
            return Err("give --url or --data, not both".into());
        }
        (data, url) if data > url => connect.url = None,
        _ => connect.data = None,
    }
    let for_server = ["tls_cert", "tls_key", "tls_ca"];
    let for_folder = ["object_store", "memory_limit", "cache_size", "spill_limit", "acl_budget"];
    let (unused, why) = match connect.data {
        Some(_) => (for_server.as_slice(), "has no use with --data"),
        None => (for_folder.as_slice(), "needs --data"),
    };
    match unused.iter().find(|id| is_flag(given, id)) {
        Some(id) => Err(format!("--{} {why}", id.replace('_', "-"))),
        None => Ok(()),
    }
}

/// The program with the file's values as its defaults.
fn configured(mut program: clap::Command, text: &str) -> Result<clap::Command, String> {
    let all = program.get_subcommands().flat_map(clap::Command::get_arguments);
    let flags: Vec<_> = all.filter_map(|argument| argument.get_long().map(str::to_owned)).collect();
    let mut seen = HashSet::new();
    for (key, value) in text.parse::<toml::Table>().map_err(|cause| cause.to_string())? {
        let flag = key.replace('_', "-");
        if !flags.contains(&flag) {
            return Err(format!("there is no setting {key:?}{}", suggestion(&flag, &flags)));
        }
        let items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice);
        if !seen.insert(flag.clone()) {
            return Err(format!("the setting {key:?} is given twice"));
        }
        let takes_list = program.get_subcommands().flat_map(clap::Command::get_arguments).any(|argument| {
            argument.get_long() == Some(flag.as_str()) && matches!(argument.get_action(), ArgAction::Append)
        });
        if (value.is_array() && !takes_list) || items.iter().any(|item| item.is_array() || item.is_table()) {
            let shape = if takes_list { "a list of plain values" } else { "one plain value" };
            return Err(format!("the setting {key:?} takes {shape}"));
        }
        let values: Vec<_> =
            items.iter().map(|item| item.as_str().map_or_else(|| item.to_string(), str::to_owned)).collect();
        let with_default = |argument: clap::Arg| match argument.get_action() {
            _ if argument.get_long() != Some(&flag) => argument,
            ArgAction::Append => argument.default_values(values.clone()),
            _ => argument.required(false).default_value(values.concat()),
        };
        program = program.mut_subcommands(|command| command.mut_args(with_default));
    }
    Ok(program)
}
