# One node over MinIO: QUIRE_ROOT_PASSWORD=… MINIO_ROOT_PASSWORD=… docker compose -f deploy/compose.yaml up
name: quire

services:
  minio:
    image: ${MINIO_IMAGE:-minio/minio}
    # A folder at the top of its disk is a bucket.
    entrypoint: [sh, -c, mkdir -p /data/quire && exec minio server /data]
    environment:
      MINIO_ROOT_USER: quire
      MINIO_ROOT_PASSWORD: ${MINIO_ROOT_PASSWORD:?choose a password for MinIO, of 8 characters or more}
    volumes: [minio:/data]
    restart: unless-stopped

  quire:
    build: {context: .., dockerfile: deploy/Dockerfile}
    image: quire:0.1.0
    depends_on: [minio]
    environment:
      QUIRE_ROOT_PASSWORD: ${QUIRE_ROOT_PASSWORD:?choose a password for root}
      QUIRE_OBJECT_STORE: s3://quire
      AWS_ENDPOINT: http://minio:9000
      AWS_ACCESS_KEY_ID: quire
      AWS_SECRET_ACCESS_KEY: ${MINIO_ROOT_PASSWORD}
    ports: ["127.0.0.1:8815-8817:8815-8817"]
    volumes: [quire:/data]
    read_only: true
    stop_grace_period: 1m
    # It exits if the store is not up yet.
    restart: unless-stopped

volumes:
  minio:
  quire:
