//! Compiles the `.proto` files with `protox`, and turns each service into a trait.

use std::fmt::Write;

/// Writes one object-safe trait a service. A role implements it, and so can a network client.
struct Traits;

impl prost_build::ServiceGenerator for Traits {
    fn generate(&mut self, service: prost_build::Service, out: &mut String) {
        service.comments.append_with_indent(0, out);
        let _ = writeln!(out, "#[async_trait::async_trait]\npub trait {}: Send + Sync + 'static {{", service.name);
        for method in service.methods {
            method.comments.append_with_indent(1, out);
            let prost_build::Method { name, input_type, output_type, .. } = method;
            let _ = writeln!(out, "async fn {name}(&self, request: {input_type}) -> Result<{output_type}, Refusal>;");
        }
        out.push_str("}\n");
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=quire");
    let files = ["access", "audit", "catalog", "storage", "search", "coordinator", "writer", "indexer", "flight"]
        .map(|name| format!("quire/{name}.proto"));
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .service_generator(Box::new(Traits))
        .compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
