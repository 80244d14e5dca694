#!/usr/bin/env bash
# Submits a job to YARN in cluster mode. Usage: submit.sh [SPARK-SUBMIT OPTIONS] JOB.py [ARGUMENTS]
#
# OFFSETS_STORE   the store's URL.
# PYSPARK_PYTHON  a Python that has offsets, at the same path here and on every node.
set -euo pipefail

connector=$("$PYSPARK_PYTHON" -c 'from offsets.engines.session import connector_package; print(connector_package())')

# YARN shows an application's configuration and environment to other users, but not its staged files.
private_directory=$(mktemp -d)
trap 'rm -r "$private_directory"' EXIT
printf '%s' "$OFFSETS_STORE" >"$private_directory/offsets-store"
unset OFFSETS_STORE

spark-submit \
  --master yarn \
  --deploy-mode cluster \
  --packages "$connector" \
  --exclude-packages org.apache.hadoop:hadoop-client-runtime,org.apache.hadoop:hadoop-client-api \
  --conf spark.pyspark.python="$PYSPARK_PYTHON" \
  --conf spark.yarn.dist.files="file://$private_directory/offsets-store" \
  --conf spark.yarn.appMasterEnv.OFFSETS_STORE_FILE=offsets-store \
  --conf spark.yarn.maxAppAttempts=2 \
  --conf spark.yarn.am.attemptFailuresValidityInterval=1h \
  "$@"
