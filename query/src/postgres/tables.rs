//! The tables and views of `pg_catalog` and `information_schema`, with those of their columns that clients read.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::catalog::TableProvider;
use quire_model::convert::text;
use quire_model::{Result, Type, refuse, wire_type};

use super::objects::Objects;
use super::rows::{self, Rows, none};
use crate::{Scope, system};

/// Its name, its `oid`, and its rows. Each column is a name, a type unless that is `text`, and a default unless that
/// is false, 0 or NULL. Root, whose `oid` is 20001, owns everything.
pub(super) struct Table(pub &'static str, pub u32, fn(&Objects) -> Result<Rows>, &'static str);

pub(super) const TABLES: &[Table] = &[
    Table("pg_namespace", 2615, rows::namespaces, "oid oid, nspname, nspowner oid 20001, nspacl text[]"),
    Table(
        "pg_class",
        1259,
        rows::classes,
        "oid oid, relname, relnamespace oid 2200, reltype oid, reloftype oid, relowner oid 20001, relam oid,
        relfilenode oid, reltablespace oid, relpages int, reltuples float -1, relallvisible int, reltoastrelid oid,
        relhasindex bool, relisshared bool, relpersistence char p, relkind char, relnatts int, relchecks int,
        relhasrules bool, relhastriggers bool, relhassubclass bool, relrowsecurity bool, relforcerowsecurity bool,
        relispopulated bool t, relreplident char d, relispartition bool, relacl text[], reloptions text[], relpartbound",
    ),
    Table(
        "pg_attribute",
        1249,
        rows::attributes,
        "attrelid oid, attname, atttypid oid, attlen int, attnum int, atttypmod int, attndims int, attbyval bool,
        attstorage char p, attcompression char '', attnotnull bool, atthasdef bool, atthasmissing bool,
        attidentity char '', attgenerated char '', attisdropped bool, attislocal bool t, attinhcount int,
        attcollation oid, attstattarget int -1, attacl text[], attoptions text[], attfdwoptions text[]",
    ),
    Table("pg_attrdef", 2604, rows::defaults, "oid oid, adrelid oid, adnum int, adbin"),
    Table(
        "pg_type",
        1247,
        rows::types,
        "oid oid, typname, typnamespace oid, typowner oid 20001, typlen int, typbyval bool, typtype char b,
        typcategory char, typispreferred bool, typisdefined bool t, typdelim char comma, typrelid oid, typelem oid,
        typarray oid, typinput, typoutput, typreceive, typsend, typstorage char p, typnotnull bool, typbasetype oid,
        typtypmod int -1, typndims int, typcollation oid, typdefaultbin, typdefault, typacl text[]",
    ),
    Table(
        "pg_index",
        2610,
        rows::indexes,
        "indexrelid oid, indrelid oid, indnatts int, indnkeyatts int, indisunique bool, indnullsnotdistinct bool,
        indisprimary bool, indisexclusion bool, indimmediate bool t, indisclustered bool, indisvalid bool t,
        indisready bool t, indislive bool t, indisreplident bool, indkey int2vector, indcollation oidvector,
        indclass oidvector, indoption int2vector, indexprs, indpred",
    ),
    Table(
        "pg_constraint",
        2606,
        rows::constraints,
        "oid oid, conname, connamespace oid 2200, contype char, condeferrable bool, condeferred bool,
        convalidated bool t, conrelid oid, contypid oid, conindid oid, conparentid oid, confrelid oid,
        confupdtype char '', confdeltype char '', confmatchtype char '', conislocal bool t, coninhcount int,
        connoinherit bool, conkey int[], confkey int[], conbin",
    ),
    Table(
        "pg_policy",
        3256,
        rows::policies,
        "oid oid, polname, polrelid oid, polcmd char, polpermissive bool, polroles oid[], polqual, polwithcheck",
    ),
    Table(
        "pg_database",
        1262,
        rows::databases,
        "oid oid, datname, datdba oid 20001, encoding int 6, datlocprovider char c, datistemplate bool,
        datallowconn bool t, datconnlimit int -1, dattablespace oid, datcollate text C, datctype text C, datlocale,
        daticulocale, daticurules, datacl text[]",
    ),
    Table(
        "pg_roles",
        12000,
        rows::roles,
        "rolname, rolsuper bool, rolinherit bool t, rolcreaterole bool, rolcreatedb bool, rolcanlogin bool,
        rolreplication bool, rolconnlimit int -1, rolpassword text ********, rolvaliduntil timestamptz,
        rolbypassrls bool, rolconfig text[], oid oid",
    ),
    Table(
        "pg_auth_members",
        1261,
        rows::memberships,
        "oid oid, roleid oid, member oid, grantor oid 20001, admin_option bool, inherit_option bool t, set_option bool",
    ),
    Table("pg_settings", 12001, rows::settings, "name, setting, unit, category, short_desc, context, vartype, source"),
    Table("pg_am", 2601, rows::methods, "oid oid, amname, amhandler, amtype char"),
    Table("pg_opclass", 2616, rows::operator_classes, "oid oid, opcmethod oid, opcname, opcnamespace oid 2200, opcdefault bool"),
    Table("pg_extension", 3079, rows::extensions, "oid oid, extname, extowner oid 20001, extnamespace oid 2200, extversion"),
    // Quire has none of what these list.
    Table("pg_collation", 3456, none, "oid oid, collname, collnamespace oid, collprovider char"),
    Table("pg_depend", 2608, none, "classid oid, objid oid, objsubid int, refclassid oid, refobjid oid, refobjsubid int, deptype char"),
    Table("pg_description", 2609, none, "objoid oid, classoid oid, objsubid int, description"),
    Table("pg_shdescription", 2396, none, "objoid oid, classoid oid, description"),
    Table("pg_enum", 3501, none, "oid oid, enumtypid oid, enumsortorder float, enumlabel"),
    Table("pg_foreign_table", 3118, none, "ftrelid oid, ftserver oid, ftoptions text[]"),
    Table("pg_inherits", 2611, none, "inhrelid oid, inhparent oid, inhseqno int, inhdetachpending bool"),
    Table("pg_partitioned_table", 3350, none, "partrelid oid, partstrat char, partnatts int, partdefid oid"),
    Table(
        "pg_proc",
        1255,
        none,
        "oid oid, proname, pronamespace oid, proowner oid, prolang oid, prokind char, proretset bool, prorettype oid,
        proargtypes oidvector, proallargtypes oid[], proargmodes text[], proargnames text[], prosrc",
    ),
    Table("pg_publication", 6104, none, "oid oid, pubname, pubowner oid, puballtables bool"),
    Table("pg_publication_namespace", 6237, none, "oid oid, pnpubid oid, pnnspid oid"),
    Table("pg_publication_rel", 6106, none, "oid oid, prpubid oid, prrelid oid, prqual, prattrs int2vector"),
    Table("pg_range", 3541, none, "rngtypid oid, rngsubtype oid, rngmultitypid oid"),
    Table("pg_rewrite", 2618, none, "oid oid, rulename, ev_class oid, ev_type char, ev_enabled char"),
    Table(
        "pg_sequence",
        2224,
        none,
        "seqrelid oid, seqtypid oid, seqstart int, seqincrement int, seqmax int, seqmin int, seqcache int, seqcycle bool",
    ),
    Table(
        "pg_statistic_ext",
        3381,
        none,
        "oid oid, stxrelid oid, stxname, stxnamespace oid, stxkeys int2vector, stxstattarget int, stxkind text[]",
    ),
    Table("pg_tablespace", 1213, none, "oid oid, spcname, spcowner oid"),
    Table("pg_trigger", 2620, none, "oid oid, tgrelid oid, tgname, tgenabled char, tgisinternal bool, tgconstraint oid"),
];

const VIEWS: &str = include_str!("views.sql");

pub(crate) enum Found {
    Table(Arc<dyn TableProvider>),
    /// Its query.
    View(&'static str),
}

/// How the catalog holds values of the type with this name.
pub(super) fn column(name: &str, ty: &str) -> Field {
    let data_type = match ty {
        "oid" => DataType::UInt32,
        "oid[]" | "oidvector" => DataType::new_list(DataType::UInt32, true),
        "int2vector" => DataType::new_list(DataType::Int64, true),
        other => Type::parse(other).unwrap_or(Type::String).arrow(),
    };
    let mark = ["char", "int2vector", "oidvector"].contains(&ty).then(|| (wire_type::METADATA_KEY.into(), ty.into()));
    Field::new(name, data_type, true).with_metadata(HashMap::from_iter(mark))
}

/// Reads texts as the column's values.
pub(super) fn values<'a>(column: &Field, cells: impl Iterator<Item = Option<&'a str>>) -> Result<ArrayRef> {
    let strict = arrow::compute::CastOptions { safe: false, ..Default::default() };
    Ok(arrow::compute::cast_with_options(&text::column(cells, &Type::of(column)?)?, column.data_type(), &strict)?)
}

impl Table {
    fn columns(&self) -> impl Iterator<Item = (Field, Option<&'static str>)> + use<> {
        self.3.split(',').map(|words| {
            let mut words = words.split_whitespace();
            let (name, ty) = (words.next().unwrap_or_default(), words.next().unwrap_or("text"));
            let default = match (words.next(), ty) {
                (Some("''"), _) => Some(""),
                (Some("comma"), _) => Some(","),
                (None, "bool" | "int" | "oid") => Some("0"),
                (given, _) => given,
            };
            (column(name, ty), default)
        })
    }

    fn read(&self, scope: &Scope) -> Result<Vec<ArrayRef>> {
        let rows = self.2(&Objects::of(scope))?;
        let column = |(column, default): (Field, Option<&str>)| {
            let given = rows.iter().map(|row| row.iter().find(|(name, _)| name == column.name()));
            values(&column, given.map(|given| given.map(|(_, value)| value.as_str()).or(default)))
        };
        self.columns().map(column).collect()
    }
}

/// `None` if the schema has no such table or view.
pub(crate) fn find(scope: &Scope, schema: &str, name: &str) -> Result<Option<Found>> {
    let table = TABLES.iter().find(|table| schema == "pg_catalog" && table.0 == name);
    let head = format!("CREATE VIEW {schema}.{name} AS");
    let view = VIEWS.split_once(&head).and_then(|(_, rest)| rest.split(';').next());
    if table.is_none() && view.is_none() {
        return Ok(None);
    }
    if scope.is_of_rule {
        refuse!(NotSupported, "a policy or a mask cannot read the tables of schema {schema}");
    }
    scope.notes.named(&format!("{schema}.{name}"));
    // Clients' queries of these are full of subqueries that no join could stand for.
    scope.notes.needs_subqueries_by_row();
    let Some(table) = table else { return Ok(view.map(Found::View)) };
    let schema = Schema::new(Vec::from_iter(table.columns().map(|(column, _)| column)));
    system::gathered(scope, schema, move |scope| system::once(async move { table.read(&scope) }))
        .map(Found::Table)
        .map(Some)
}
