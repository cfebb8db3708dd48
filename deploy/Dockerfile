# From the checkout's root: docker build -f deploy/Dockerfile -t quire:0.1.0 .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --package quire-cli && strip -o /quire target/release/quire

FROM debian:bookworm-slim
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /data --create-home quire
COPY --from=build /quire /usr/local/bin/quire
USER 10001:10001
WORKDIR /data
ENV TMPDIR=/data QUIRE_FLIGHT_ADDR=0.0.0.0:8815 QUIRE_PG_ADDR=0.0.0.0:8816 QUIRE_HTTP_ADDR=0.0.0.0:8817
VOLUME /data
EXPOSE 8815 8816 8817
ENTRYPOINT ["quire"]
CMD ["serve"]
