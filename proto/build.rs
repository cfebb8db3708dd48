//! Compiles the `.proto` files with `protox`, and turns each service into a trait.

use std::fmt::Write;

/// Writes one object-safe trait a service, which a role implements. `Remote` implements it too, by sending each call as
/// bytes, and `serve_<service>` takes those bytes to the role.
struct Traits;

impl prost_build::ServiceGenerator for Traits {
    fn generate(&mut self, service: prost_build::Service, out: &mut String) {
        let (mut declared, mut sent, mut served) = (String::new(), String::new(), String::new());
        for method in service.methods {
            method.comments.append_with_indent(1, &mut declared);
            let prost_build::Method { name, proto_name, input_type, output_type, .. } = method;
            let head = format!("async fn {name}(&self, request: {input_type}) -> Result<{output_type}, Refusal>");
            let path = format!("/{}.{}/{proto_name}", service.package, service.name);
            let _ = writeln!(declared, "{head};");
            let _ = writeln!(sent, "{head} {{ decoded(self.0.call({path:?}, encoded(&request)).await?) }}");
            let _ = writeln!(served, "{path:?} => Ok(encoded(&role.{name}(decoded(request)?).await?)),");
        }
        service.comments.append_with_indent(0, out);
        let (name, snake_name) = (&service.name, service.name.to_lowercase());
        let _ = writeln!(
            out,
            "#[async_trait::async_trait]
            pub trait {name}: Send + Sync + 'static {{ {declared} }}
            #[async_trait::async_trait]
            impl {name} for Remote {{ {sent} }}
            pub async fn serve_{snake_name}(role: &dyn {name}, path: &str, request: Bytes) -> Result<Bytes, Refusal> {{
                match path {{ {served} _ => Err(unknown(path)) }}
            }}"
        );
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=quire");
    let files = [
        "access",
        "audit",
        "catalog",
        "storage",
        "search",
        "streams",
        "derived",
        "shared",
        "reader",
        "cluster",
        "coordinator",
        "backup",
        "raft",
        "writer",
        "indexer",
        "flight",
    ];
    prost_build::Config::new()
        .bytes(["."])
        .btree_map(["."])
        .service_generator(Box::new(Traits))
        .compile_fds(protox::compile(files.map(|name| format!("quire/{name}.proto")), ["."])?)?;
    // The one service that users call is served by tonic, and reflection shows its comments.
    let mut public = protox::Compiler::new(["."])?;
    public.include_source_info(true).open_file("quire/v1.proto")?;
    std::fs::write(format!("{}/quire.v1.bin", std::env::var("OUT_DIR")?), public.encode_file_descriptor_set())?;
    tonic_prost_build::configure().build_client(false).compile_fds(public.file_descriptor_set())?;
    Ok(())
}
