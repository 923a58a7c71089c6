"""The private names of Ray and uvicorn that Parley depends on."""

from parley.deployments import variables

_SERVE = "ray.serve._private"
_UVICORN_HTTP = "uvicorn.protocols.http.httptools_impl:HttpToolsProtocol"
_UVICORN_WEBSOCKET = "uvicorn.protocols.websockets.websockets_sansio_impl:WebSocketsSansIOProtocol"

# What must exist. For a function, the names of its first parameters.
NAMES = {
    "ray._common.usage.usage_lib:is_ray_init_cluster": "gcs_client",
    "ray._private.node:Node.start_monitor": "self",
    "ray._private.services:start_api_server": "",
    "ray._private.authentication.http_token_authentication:start_metrics_wsgi_server": "port app addr",
    "ray.serve.context:_get_global_client": "raise_if_no_controller_running",
    "ray.serve.handle:DeploymentBroadcastResponse._fetch_replica_results_async": "self",
    f"{_SERVE}.api:HTTP_PROXY_TIMEOUT": "",
    f"{_SERVE}.api:serve_start": "http_options grpc_options",
    f"{_SERVE}.application_state:ApplicationState.apply_app_config": "self config",
    f"{_SERVE}.application_state:ApplicationState.status": "",
    f"{_SERVE}.application_state:ApplicationState.update": "self",
    f"{_SERVE}.application_state:override_deployment_info": "deployment_infos override_config",
    f"{_SERVE}.client:ServeControllerClient.deploy_apps": "self config _blocking",
    f"{_SERVE}.client:ServeControllerClient.get_deployment_info": "self name app_name",
    f"{_SERVE}.config:ReplicaConfig.init_kwargs": "",
    f"{_SERVE}.controller:ServeController.check_alive": "self",
    f"{_SERVE}.deployment_state:ReplicaStateContainer.count": "self exclude_version version states",
    f"{_SERVE}.controller:ServeController.get_app_configs": "self",
    f"{_SERVE}.controller:ServeController.get_grpc_config": "self",
    f"{_SERVE}.controller:RAY_SERVE_ENABLE_HA_PROXY": "",
    f"{_SERVE}.controller:CONTROL_LOOP_INTERVAL_S": "",
    f"{_SERVE}.controller:asyncio.sleep": "",
    f"{_SERVE}.deployment_state:CONTROL_LOOP_INTERVAL_S": "",
    f"{_SERVE}.deployment_state:ActorReplicaWrapper.check_health": "self",
    f"{_SERVE}.deployment_state:DeploymentState.check_and_update_replicas": "self",
    f"{_SERVE}.deployment_state:ActorReplicaWrapper.start": "self",
    f"{_SERVE}.deployment_state:DeploymentActorWrapper.start": "self deployment_runtime_env",
    f"{_SERVE}.deployment_state:DeploymentStateManager.is_ready_for_shutdown": "self",
    f"{_SERVE}.deployment_state:DeploymentStateManager.shutdown": "self",
    f"{_SERVE}.haproxy:HAPROXY_CONFIG_TEMPLATE": "",
    f"{_SERVE}.haproxy:HAProxyApi.__init__": "self cfg backend_configs config_file_path",
    f"{_SERVE}.haproxy:HAProxyApi._graceful_reload": "self",
    f"{_SERVE}.haproxy:HAProxyApi._is_running": "self",
    f"{_SERVE}.haproxy:HAProxyApi._start_and_wait_for_haproxy": "self",
    f"{_SERVE}.haproxy:HAProxyApi.is_running": "self",
    f"{_SERVE}.haproxy:HAProxyApi.start": "self",
    f"{_SERVE}.haproxy:HAProxyApi.stop": "self",
    f"{_SERVE}.haproxy:HAProxyConfig.bufsize": "",
    f"{_SERVE}.haproxy:HAProxyConfig.exporter_socket_path": "",
    f"{_SERVE}.haproxy:HAProxyConfig.health_check_inter": "",
    f"{_SERVE}.haproxy:HAProxyConfig.log_target": "",
    f"{_SERVE}.haproxy:HAProxyConfig.maxconn": "",
    f"{_SERVE}.haproxy:HAProxyConfig.metrics_socket_path": "",
    f"{_SERVE}.haproxy:HAProxyConfig.server_state_file": "",
    f"{_SERVE}.haproxy:HAProxyConfig.socket_path": "",
    f"{_SERVE}.haproxy:start_metrics_wsgi_server": "",
    f"{_SERVE}.proxy_state:PROXY_HEALTH_CHECK_PERIOD_S": "",
    f"{_SERVE}.proxy_state:PROXY_HEALTH_CHECK_TIMEOUT_S": "",
    f"{_SERVE}.proxy_state:PROXY_READY_CHECK_TIMEOUT_S": "",
    f"{_SERVE}.proxy_state:ProxyStateManager.shutdown": "self",
    f"{_SERVE}.proxy_state:ProxyState.reconcile": "self",
    f"{_SERVE}.proxy_state:ProxyState.status": "",
    f"{_SERVE}.proxy_state:wrap_as_future": "ref",
    f"{_SERVE}.storage.kv_store:RayInternalKVStore.put": "self",
    f"{_SERVE}.replica:Replica.perform_graceful_shutdown": "self",
    f"{_SERVE}.replica:Replica._direct_ingress_asgi": "self scope receive send",
    f"{_SERVE}.replica:RUNNING_REQUESTS_KEY": "",
    f"{_SERVE}.request_router.request_router:RequestRouter.curr_replicas": "",
    f"{_SERVE}.request_router.common:RequestRoutingContext.should_backoff": "",
    **{
        f"{_SERVE}.constants:{name}": ""
        for name in (variables.HAPROXY, variables.DIRECT_INGRESS, *variables.SERVE_DEFAULTS)
    },
    "uvicorn:Server.startup": "self sockets",
    f"{_UVICORN_HTTP}.on_headers_complete": "self",
    f"{_UVICORN_HTTP}.on_message_begin": "self",
    f"{_UVICORN_HTTP}.send_400_response": "self msg",
    f"{_UVICORN_WEBSOCKET}.handle_bytes": "self event",
    f"{_UVICORN_WEBSOCKET}.handle_connect": "self event",
    f"{_UVICORN_WEBSOCKET}.send_receive_event_to_app": "self",
    f"{_UVICORN_WEBSOCKET}.shutdown": "self",
    "websockets.http11:MAX_LINE_LENGTH": "",
}

# An instance's attribute cannot be looked up in its class, so these name the method that sets it.
ATTRIBUTES = {
    f"{_SERVE}.application_state:ApplicationState.__init__": "_target_state",
    f"{_SERVE}.deployment_state:ActorReplicaWrapper.__init__": "_probe_ref",
    f"{_SERVE}.deployment_state:DeploymentState.__init__": "_in_transition",
    f"{_SERVE}.application_state:ApplicationStateManager.__init__": "_application_states",
    f"{_SERVE}.config:ReplicaConfig.__init__": "serialized_init_kwargs",
    f"{_SERVE}.deployment_state:DeploymentStateManager.__init__": "_deployment_states",
    f"{_UVICORN_WEBSOCKET}.__init__": "close_sent",
}
