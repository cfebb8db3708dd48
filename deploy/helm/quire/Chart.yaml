apiVersion: v2
name: quire
description: A database that can say what was known, when, from whom, and who may see it
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
