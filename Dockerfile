FROM python:3.11-slim-bookworm AS build
ARG EXTRAS=postgres,redis,s3
WORKDIR /source
COPY . .
RUN python -m venv /opt/ulpwatch \
    && /opt/ulpwatch/bin/pip install --no-cache-dir \
        --constraint requirements.lock --constraint requirements-backends.lock ".[${EXTRAS}]"

FROM python:3.11-slim-bookworm
# A worker compiles C kernels and runs them under bubblewrap. Health checks use curl, and backups pg_dump.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap curl g++ gcc libc6-dev postgresql-client \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --user-group --create-home ulpwatch \
    && install --directory --owner ulpwatch --group ulpwatch --mode 700 /var/lib/ulpwatch /var/lib/ulpwatch/tensors
# The compose file's GPU worker has the host's /proc in here, out of its user's reach.
RUN chmod 700 /root
COPY --from=build /opt/ulpwatch /opt/ulpwatch
ENV PATH=/opt/ulpwatch/bin:$PATH ULPWATCH_DATA=/var/lib/ulpwatch
USER 10001:10001
WORKDIR /home/ulpwatch
EXPOSE 8000
CMD ["ulpwatch", "serve", "--host", "0.0.0.0"]
