load_from:
  - grpc_server: {host: capprov-code, port: 4000, location_name: capprov}
